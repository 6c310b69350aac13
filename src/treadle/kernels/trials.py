"""Choosing a CPU's precision and kernels by measuring them."""

import platform
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from treadle.architecture.shape import Shape
from treadle.cache import cache_root
from treadle.errors import InputError
from treadle.files import json_sha256, read_json, write_json
from treadle.kernels.cpu.blocked_attention import blocked_attend
from treadle.kernels.cpu.linears import mixed_linear, onednn_linear, own_linear
from treadle.kernels.limits import SHORTEST_SEQUENCE, SMALLEST_WIDTH
from treadle.kernels.selection import Kernels
from treadle.model.attention import attend
from treadle.model.operations import Operations
from treadle.recipe.data import Data

_CLEAR_WIN = 1.1  # Below this, noise would decide.
# A trial's operands stay in the cache. A whole step's do not, which favours matmul.cpp by 6 to 15%.
_WIN_OVER_OWN = 1.25
_TRIAL_SIDE = 768
_FEWEST_TRIALS, _MOST_TRIALS, _ENOUGH_SECONDS = 3, 15, 2.0

Kernel = Callable[..., Tensor]

linear = Operations().linear

_PRODUCTS: dict[Kernel, Kernels] = {
    own_linear: Kernels(own_products=True),
    onednn_linear: Kernels(onednn=True),
    mixed_linear: Kernels(onednn=True, plain_weight_gradients=True),
}


@dataclass(frozen=True)
class _Precision:
    fp32_is_faster: bool


Answer = TypeVar("Answer", Kernels, _Precision)


@cache
def processor_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def fp32_products_are_faster() -> bool:
    """Some CPUs have bf16 instructions that run at half the rate of their fp32 ones."""

    def in_bf16(x: Tensor, weight: Tensor) -> Tensor:
        return linear(x.bfloat16(), weight.bfloat16())

    x, weight = (_operand(_TRIAL_SIDE, _TRIAL_SIDE, dtype=torch.float32) for _ in range(2))
    return _winner(in_bf16, [linear], x, weight) is linear


def fp32_is_faster(shape: Shape, data: Data | None = None) -> bool:
    def measure() -> _Precision:
        return _Precision(fp32_products_are_faster())

    is_wide = shape.width >= SMALLEST_WIDTH
    return is_wide and _remembered(_Precision, measure, data).fp32_is_faster


def fastest_kernels(shape: Shape, data: Data, sequences: int, dtype: torch.dtype) -> Kernels:
    if shape.width < SMALLEST_WIDTH:
        return Kernels()
    is_long = data.seq_len >= SHORTEST_SEQUENCE
    products = [each for each in _PRODUCTS if _PRODUCTS[each].are_available(dtype, shape.head_dim)]
    can_block = is_long and shape.has_plain_softmax
    has_blocked = can_block and Kernels(blocked_attention=True).are_available(dtype, shape.head_dim)

    def measure() -> Kernels:
        tokens, length = min(4096, sequences * data.seq_len), min(1024, data.seq_len)
        product = _fastest_product(products, shape, tokens, dtype) if products else linear
        blocked = has_blocked and _blocked_attention_wins(shape, sequences, length, dtype)
        return replace(_PRODUCTS.get(product, Kernels()), blocked_attention=blocked)

    offered = [has_blocked, *(product.__name__ for product in products)]
    sizes = [shape.width, shape.ffn, shape.heads, shape.kv_heads, shape.head_dim, data.seq_len]
    return _remembered(Kernels, measure, data, *offered, *sizes, sequences, str(dtype))


def _host() -> list[str | int]:
    return [processor_name(), torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()]


def _remembered(
    kind: type[Answer], measure: Callable[[], Answer], data: Data | None, *question: Any
) -> Answer:
    """Measured once for each host, so that the noise of timing does not set runs apart."""
    key = json_sha256([*_host(), torch.__version__, *(f.name for f in fields(kind)), *question])
    path = cache_root(data.cache_dir if data else None) / "kernels" / f"{key[:24]}.json"
    with suppress(InputError, TypeError):
        return kind(**read_json(path))
    answer = measure()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, asdict(answer))
    return answer


def _fastest_product(
    challengers: Sequence[Kernel], shape: Shape, tokens: int, dtype: torch.dtype
) -> Kernel:
    x, weight = (_operand(rows, shape.width, dtype=dtype) for rows in (tokens, shape.ffn))
    libraries = [each for each in challengers if each is not own_linear]
    library = _winner(linear, libraries, x, weight) if libraries else linear
    if own_linear not in challengers:
        return library
    return _winner(own_linear, [library], x, weight, margin=_WIN_OVER_OWN)


def _blocked_attention_wins(shape: Shape, sequences: int, length: int, dtype: torch.dtype) -> bool:
    queries, keys = (
        _operand(sequences, length, heads, shape.head_dim, dtype=dtype).transpose(1, 2)
        for heads in (shape.heads, shape.kv_heads)
    )
    blocked, plain = (partial(kernel, mask=None) for kernel in (blocked_attend, attend))
    return _winner(plain, [blocked], queries, keys, keys) is blocked


def _operand(*size: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(size, dtype=dtype, generator=torch.Generator(), requires_grad=True)


def _winner(
    holder: Kernel, challengers: Sequence[Kernel], *operands: Tensor, margin: float = _CLEAR_WIN
) -> Kernel:
    """By the median of several passes, forward and backward, taken in turn."""
    leads: dict[Kernel, list[float]] = {kernel: [] for kernel in (holder, *challengers)}
    deadline = time.perf_counter() + _ENOUGH_SECONDS
    for trial in range(_MOST_TRIALS):
        if trial >= _FEWEST_TRIALS and time.perf_counter() > deadline:
            break
        seconds = {kernel: _seconds(kernel, operands) for kernel in leads}
        for kernel, own in leads.items():
            own.append(seconds[holder] / seconds[kernel])
    lead = {kernel: statistics.median(own) for kernel, own in leads.items()}
    lead[holder] = margin
    return max(lead, key=lead.__getitem__)


def _seconds(kernel: Kernel, operands: Sequence[Tensor]) -> float:
    started = time.perf_counter()
    output = kernel(*operands)
    torch.autograd.grad(output, operands, output.detach())
    return time.perf_counter() - started
