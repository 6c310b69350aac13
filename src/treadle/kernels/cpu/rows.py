"""The functions of rows.cpp. They know nothing of autograd.

A tensor is [rows, columns], or has a leading dimension of workers. `dtype` is that of the products.
"""

import ctypes

import torch
from torch import Tensor

from treadle.kernels.cpu.calls import call
from treadle.kernels.cpu.native import library

_GAIN_SHARES = 64  # A fixed number, so that the threads do not affect a sum.
_Matrix = ctypes.c_int64 * 3


def rows_library(dtype: torch.dtype) -> ctypes.CDLL:
    return library("rows.cpp", dtype)


def norm(x: Tensor, gain: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    output = torch.empty_like(x, dtype=dtype)
    _call("norm", dtype, x, gain.unsqueeze(-2), eps, output)
    return output


def norm_backward(
    x: Tensor, gain: Tensor, eps: float, gradient: Tensor, of_residual: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of `x`, with `of_residual` added, and of the gain, in rows to be summed.

    The output's `gradient` becomes the output.
    """
    of_x, of_gains = torch.empty_like(x), x.new_empty(*x.shape[:-2], _GAIN_SHARES, x.shape[-1])
    inputs = x, gain.unsqueeze(-2), eps
    _call("norm_backward", gradient.dtype, *inputs, gradient, of_residual, of_x, of_gains)
    return of_x, of_gains


def add_to_residual(x: Tensor, branch: Tensor) -> Tensor:
    output = torch.empty_like(x)
    _call("add", branch.dtype, x.view_as(branch), branch, output.view_as(branch))
    return output


def add_in_place(total: Tensor, part: Tensor) -> None:
    _call("add", part.dtype, total, part.contiguous(), total)


def gate(both: Tensor) -> Tensor:
    """silu(the left half) * the right half."""
    output = both.new_empty(*both.shape[:-1], both.shape[-1] // 2)
    _call("gate", both.dtype, both, output)
    return output


def gate_backward(both: Tensor, gradient: Tensor) -> None:
    """The input becomes its gradient, and the output's `gradient` becomes the output."""
    _call("gate_backward", both.dtype, both, gradient)
    torch.autograd.graph.increment_version(both)


def exponentiate(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Overwrite each row with exp(row - its maximum). Return those, the maxima and the sums."""
    totals = logits.new_empty(len(logits), 2, dtype=torch.float32)
    _call("exponentiate", logits.dtype, logits, totals)
    return logits, totals[:, 0], totals[:, 1]


def _call(name: str, dtype: torch.dtype, first: Tensor, *others: Tensor | float) -> None:
    function, values = getattr(rows_library(dtype), name), (first, *others)
    for worker in range(len(first) if first.dim() == 3 else 1):
        passed = (_passed(each, worker) for each in values)
        call(function, torch.get_num_threads(), *passed, holding=values)


def _passed(value: Tensor | float, worker: int) -> object:
    if not isinstance(value, Tensor):
        return ctypes.c_float(value)
    if not value.is_contiguous():
        raise ValueError(f"the kernels take no tensor with strides {value.stride()}")
    rows, columns = value.shape[-2:]
    return _Matrix(value.data_ptr() + worker * rows * columns * value.itemsize, rows, columns)
