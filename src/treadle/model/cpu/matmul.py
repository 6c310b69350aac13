"""fp32 products through matmul.cpp. They know nothing of autograd.

A tensor is [rows, columns], or has a leading dimension of workers.
"""

import ctypes

import torch
from torch import Tensor

from treadle.model.cpu.native import library

_View = ctypes.c_int64 * 5


def matmul_library() -> ctypes.CDLL:
    return library("matmul.cpp", torch.float32)


def own_matmul(
    left: Tensor, right: Tensor, addend: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """left @ right + addend. Unlike PyTorch's libraries, it copies no whole operand.

    `addend` and `out` may be the same, and their rows must each be contiguous.
    """
    size = (*left.shape[:-1], right.shape[-1])
    out = left.new_empty(size) if out is None else out
    results = (out,) if addend is None else (out, addend)
    if (
        right.shape[:-1] != (*left.shape[:-2], left.shape[-1])
        or any(each.shape != size or not _has_whole_rows(each) for each in results)
        or any(each.dtype != torch.float32 for each in (left, right, *results))
    ):
        raise ValueError(f"no fp32 product of {left.shape} and {right.shape} fits {out.shape}")
    if left.numel() == 0 or right.numel() == 0:
        return out.zero_() if addend is None else out.copy_(addend)
    operands = (_with_a_unit_stride(left), _with_a_unit_stride(right), addend, out)
    for worker in range(len(out) if out.dim() == 3 else 1):
        views = (_View() if each is None else _view(each, worker) for each in operands)
        matmul_library().matmul(torch.get_num_threads(), *views)
    return out


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    own_matmul(left, right, total, total)


def _has_whole_rows(x: Tensor) -> bool:
    return x.stride(-1) == 1 or x.shape[-1] <= 1 or x.numel() == 0


def _with_a_unit_stride(x: Tensor) -> Tensor:
    return x if _has_whole_rows(x) or x.stride(-2) == 1 else x.contiguous()


def _view(x: Tensor, worker: int) -> object:
    start = x.data_ptr() + worker * x.stride(0) * x.itemsize
    return _View(start, *x.shape[-2:], x.stride(-2), 1 if _has_whole_rows(x) else x.stride(-1))
