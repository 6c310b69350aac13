"""Choosing a CPU's kernels by measuring them."""

import itertools
import platform
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from treadle.cache import cache_root
from treadle.errors import InputError
from treadle.files import json_sha256, read_json, write_json
from treadle.model.attention import attend
from treadle.model.cpu.blocked_attention import blocked_attend
from treadle.model.cpu.onednn import onednn_linear
from treadle.model.kernels import Kernels
from treadle.model.layers import linear
from treadle.recipe.data import Data
from treadle.recipe.model import Shape

_CLEAR_WIN = 1.3  # Below this, noise could decide, and two runs of one recipe would differ.
_SMALLEST_WIDTH = 96  # Narrower models spend their time outside these kernels.
_SHORTEST_SEQUENCE = 128
_TRIALS = 5

Kernel = Callable[..., Tensor]


@cache
def processor_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def fastest_kernels(shape: Shape, data: Data, sequences: int, dtype: torch.dtype) -> Kernels:
    """Measured once for each host and shape, and then remembered."""
    if shape.width < _SMALLEST_WIDTH:
        return Kernels()
    is_long = data.seq_len >= _SHORTEST_SEQUENCE
    has_onednn = Kernels(onednn=True).are_available(dtype, shape.head_dim)
    has_blocked = is_long and Kernels(blocked_attention=True).are_available(dtype, shape.head_dim)
    host = [processor_name(), torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()]
    sizes = [shape.width, shape.ffn, shape.heads, shape.kv_heads, shape.head_dim, data.seq_len]
    key = json_sha256([*host, torch.__version__, has_blocked, *sizes, sequences, str(dtype)])
    path = cache_root(data.cache_dir) / "kernels" / f"{key[:24]}.json"
    with suppress(InputError, TypeError):
        return Kernels(**read_json(path))
    kernels = Kernels(
        has_onednn and _onednn_wins(shape, min(2048, sequences * data.seq_len), dtype),
        has_blocked and _blocked_attention_wins(shape, sequences, min(1024, data.seq_len), dtype),
    )
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, asdict(kernels))
    return kernels


def _onednn_wins(shape: Shape, tokens: int, dtype: torch.dtype) -> bool:
    x, weight = (_operand(rows, shape.width, dtype=dtype) for rows in (tokens, shape.ffn))
    return _wins(onednn_linear, linear, x, weight)


def _blocked_attention_wins(shape: Shape, sequences: int, length: int, dtype: torch.dtype) -> bool:
    queries, keys = (
        _operand(sequences, length, heads, shape.head_dim, dtype=dtype).transpose(1, 2)
        for heads in (shape.heads, shape.kv_heads)
    )
    blocked, plain = (partial(kernel, mask=None) for kernel in (blocked_attend, attend))
    return _wins(blocked, plain, queries, keys, keys)


def _operand(*size: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(size, dtype=dtype, generator=torch.Generator(), requires_grad=True)


def _wins(challenger: Kernel, plain: Kernel, *operands: Tensor) -> bool:
    """By the best of several passes, forward and backward, taken in turn."""
    best = {challenger: float("inf"), plain: float("inf")}
    for _, kernel in itertools.product(range(_TRIALS), list(best)):
        started = time.perf_counter()
        output = kernel(*operands)
        output.backward(output.detach())
        best[kernel] = min(best[kernel], time.perf_counter() - started)
    return best[plain] > _CLEAR_WIN * best[challenger]
