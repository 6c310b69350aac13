"""Making a CPU fast: the allocator's settings, and kernels that are chosen by measuring them."""

import ctypes
import platform
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path

import torch

from treadle.data.prepare import cache_folder
from treadle.errors import InputError
from treadle.files import json_sha256, read_json, write_json
from treadle.model.attention import attend
from treadle.model.blocked_attention import blocked_attend
from treadle.model.kernels import Kernels, onednn_linear
from treadle.recipe.data import Data
from treadle.recipe.model import Shape

_CLEAR_WIN = 1.3  # Below this, noise could decide, and two runs of one recipe would differ.
_SMALLEST_WIDTH = 96  # Narrower models spend their time outside these kernels.
_SHORTEST_SEQUENCE = 128
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, and every step would fault them in anew."""
    if libc := _glibc():
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def return_freed_memory() -> None:
    if libc := _glibc():
        libc.malloc_trim(0)


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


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
    host = [processor_name(), torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()]
    sizes = [shape.width, shape.ffn, shape.heads, shape.kv_heads, shape.head_dim, data.seq_len]
    key = json_sha256([*host, torch.__version__, *sizes, sequences, str(dtype)])
    path = cache_folder(data.cache_dir) / "kernels" / f"{key[:24]}.json"
    with suppress(InputError, TypeError):
        return Kernels(**read_json(path))
    kernels = Kernels(
        onednn=_onednn_wins(shape, min(2048, sequences * data.seq_len), dtype),
        blocked_attention=_blocked_attention_wins(shape, sequences, data.seq_len, dtype),
    )
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, asdict(kernels))
    return kernels


def _onednn_wins(shape: Shape, tokens: int, dtype: torch.dtype) -> bool:
    if dtype != torch.float32 or not torch.backends.mkldnn.is_available():
        return False  # PyTorch sends bf16 there by itself.
    x, weight = (_operand(rows, shape.width, dtype=dtype) for rows in (tokens, shape.ffn))
    return _wins(lambda: onednn_linear(x, weight), lambda: torch.nn.functional.linear(x, weight))


def _blocked_attention_wins(shape: Shape, sequences: int, length: int, dtype: torch.dtype) -> bool:
    if length < _SHORTEST_SEQUENCE:
        return False
    queries, keys = (
        _operand(sequences, min(length, 1024), heads, shape.head_dim, dtype=dtype).transpose(1, 2)
        for heads in (shape.heads, shape.kv_heads)
    )
    operands = (queries, keys, keys, None)
    return _wins(lambda: blocked_attend(*operands), lambda: attend(*operands))


def _operand(*size: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.randn(size, dtype=dtype, generator=torch.Generator(), requires_grad=True)


def _wins(challenger: Callable[[], torch.Tensor], plain: Callable[[], torch.Tensor]) -> bool:
    """By the best of several passes, forward and backward, taken in turn."""
    best = {challenger: float("inf"), plain: float("inf")}
    for _ in range(5):
        for kernel in best:
            started = time.perf_counter()
            output = kernel()
            output.backward(output.detach())
            best[kernel] = min(best[kernel], time.perf_counter() - started)
    return best[plain] > _CLEAR_WIN * best[challenger]
