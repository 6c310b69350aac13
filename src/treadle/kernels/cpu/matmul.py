"""Products through matmul.cpp. They know nothing of autograd.

A tensor is [rows, columns], or has a leading dimension of workers.
"""

import ctypes

import torch
from torch import Tensor

from treadle.kernels.cpu.calls import call
from treadle.kernels.cpu.native import library

_View = ctypes.c_int64 * 6


def multiplies(dtype: torch.dtype) -> bool:
    """bf16 needs a processor with instructions for it."""
    return dtype in (torch.float32, torch.bfloat16) and bool(_library(dtype).is_served())


def own_matmul(
    left: Tensor, right: Tensor, addend: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """left @ right + addend. Unlike PyTorch's libraries, it copies no whole operand.

    `right` and `out` have the type of `left`, or are fp32. `right` is rounded as it is read.
    `addend` is fp32. It may be `out`, and the rows of both must each be contiguous.
    """
    size = (*left.shape[:-1], right.shape[-1])
    out = left.new_empty(size) if out is None else out
    results = (out,) if addend is None else (out, addend)
    if (
        right.shape[:-1] != (*left.shape[:-2], left.shape[-1])
        or any(each.shape != size or not _has_whole_rows(each) for each in results)
        or any(each.dtype not in (left.dtype, torch.float32) for each in (right, out))
        or (addend is not None and addend.dtype != torch.float32)
        or not multiplies(left.dtype)
    ):
        described = (f"{each.dtype}{list(each.shape)}" for each in (left, right, out))
        raise ValueError("no product of {} and {} fits {}".format(*described))
    if left.numel() == 0 or right.numel() == 0:
        return out.zero_() if addend is None else out.copy_(addend)
    operands = (_with_a_unit_stride(left), _with_a_unit_stride(right), addend, out)
    for worker in range(len(out) if out.dim() == 3 else 1):
        views = (_View() if each is None else _view(each, worker) for each in operands)
        call(_library(left.dtype).matmul, torch.get_num_threads(), *views, holding=operands)
    return out


def unrounded_matmul(left: Tensor, right: Tensor) -> Tensor:
    out = left.new_empty(*left.shape[:-1], right.shape[-1], dtype=torch.float32)
    return own_matmul(left, right, out=out)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    own_matmul(left, right, total, total)


def _library(dtype: torch.dtype) -> ctypes.CDLL:
    return library("matmul.cpp", dtype)


def _has_whole_rows(x: Tensor) -> bool:
    return x.stride(-1) == 1 or x.shape[-1] <= 1 or x.numel() == 0


def _with_a_unit_stride(x: Tensor) -> Tensor:
    return x if _has_whole_rows(x) or x.stride(-2) == 1 else x.contiguous()


def _view(x: Tensor, worker: int) -> object:
    start = x.data_ptr() + worker * x.stride(0) * x.itemsize
    strides = x.stride(-2), 1 if _has_whole_rows(x) else x.stride(-1)
    return _View(start, *x.shape[-2:], *strides, x.itemsize)
