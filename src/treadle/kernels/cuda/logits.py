"""The loss's passes over a chunk of logits, in Triton. A program takes one row.

Training reads the logits twice and writes them once. Validation only reads them, once.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK, _WARPS, _WARP_SIZE = 4096, 8, 32


def exponentiate(logits: Tensor, cap: float | None) -> tuple[Tensor, Tensor, Tensor]:
    """The same as `Operations.exponentiate`."""
    return logits, *_launch(_exponentiate, logits, cap)


def sum_exponentials(logits: Tensor, cap: float | None) -> tuple[Tensor, Tensor]:
    """The same as `Operations.sum_exponentials`."""
    return _launch(_sum_exponentials, logits, cap)


def _launch(kernel: Any, logits: Tensor, cap: float | None) -> tuple[Tensor, Tensor]:
    if not logits.is_contiguous():
        raise ValueError(f"the kernels take no tensor with strides {logits.stride()}")
    rows, columns = logits.shape
    tops, sums = logits.new_empty(2, rows, dtype=torch.float32)
    block = min(_BLOCK, triton.next_power_of_2(columns))
    # Spare warps would repeat the others' cells, and might read them after they are overwritten.
    warps = min(_WARPS, triton.cdiv(block, _WARP_SIZE))
    kernel[(rows,)](logits, tops, sums, columns, cap, block, num_warps=warps)
    return tops, sums


@triton.jit
def _capped(x, cap: tl.constexpr):
    if cap is not None:
        x = cap * (1 - 2 / (tl.exp(x * (2 / cap)) + 1))  # Triton's core has no tanh.
    return x


@triton.jit(do_not_specialize_on_alignment=["sums"])
def _exponentiate(
    logits, tops, sums, columns: tl.constexpr, cap: tl.constexpr, block: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    cells, lanes = logits + row * columns + tl.arange(0, block), tl.arange(0, block)
    largest = tl.full([block], -float("inf"), tl.float32)
    for start in range(0, columns, block):
        x = tl.load(cells + start, lanes + start < columns, other=-float("inf"))
        largest = tl.maximum(largest, x.to(tl.float32))
    top = _capped(tl.max(largest), cap)
    total = tl.zeros([block], tl.float32)
    for start in range(0, columns, block):
        is_inside = lanes + start < columns
        x = _capped(tl.load(cells + start, is_inside, other=0).to(tl.float32), cap)
        powers = tl.exp(tl.where(is_inside, x - top, -float("inf")))
        total += powers
        if cap is not None:
            powers *= 1 - (x / cap) * (x / cap)
        tl.store(cells + start, powers, is_inside)
    tl.store(tops + row, top)
    tl.store(sums + row, tl.sum(total))


@triton.jit(do_not_specialize_on_alignment=["sums"])
def _sum_exponentials(
    logits, tops, sums, columns: tl.constexpr, cap: tl.constexpr, block: tl.constexpr
):
    """The sum so far is scaled down whenever a larger maximum turns up."""
    row = tl.program_id(0).to(tl.int64)
    cells, lanes = logits + row * columns + tl.arange(0, block), tl.arange(0, block)
    top = tl.full([], -float("inf"), tl.float32)
    total = tl.zeros([block], tl.float32)
    for start in range(0, columns, block):
        is_inside = lanes + start < columns
        x = _capped(tl.load(cells + start, is_inside, other=0).to(tl.float32), cap)
        x = tl.where(is_inside, x, -float("inf"))
        new_top = tl.maximum(top, tl.max(x))
        total = total * tl.exp(top - new_top) + tl.exp(x - new_top)
        top = new_top
    tl.store(tops + row, top)
    tl.store(sums + row, tl.sum(total))
