"""Grouped matrix products: the rows of x are sorted into groups, and each group has a matrix."""

from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

GroupedProduct = Callable[[Tensor, Tensor, Tensor], Tensor]
Multiply = Callable[[Tensor, Tensor, Tensor], None]
"""Writes left @ right into its third argument. It computes in the type of `left`."""

_ALIGNMENT = 8  # Of a row's length, for PyTorch's kernel.


def grouped_linear(x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    """The first counts[0] rows @ weight[0].T, and so on, in the type of x."""
    is_aligned = not any(length % _ALIGNMENT for length in weight.shape[1:])
    if x.is_cuda and x.dtype == torch.bfloat16 and is_aligned:
        return F.grouped_mm(x, weight.to(x.dtype).mT, offs=counts.cumsum(0, dtype=torch.int32))
    return _by_group(x, weight, counts)


def by_group_through(name: str, multiply: Multiply) -> GroupedProduct:
    """One product for each group. They are operators, so that one graph serves any counts."""

    @torch.library.custom_op(f"treadle::{name}", mutates_args=())
    def product(x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
        y = x.new_empty(len(x), weight.shape[1])
        for group, rows in enumerate(_groups(counts)):
            if rows.stop > rows.start:
                multiply(x[rows], weight[group].T, y[rows])
        return y

    @torch.library.custom_op(f"treadle::{name}_gradient", mutates_args=())
    def gradient(grad: Tensor, x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
        total = weight.new_empty(weight.shape)
        for own, rows in zip(total, _groups(counts), strict=True):
            multiply(grad[rows].T, x[rows], own)
        return total

    def keep(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (x, weight, counts), (of_x, of_weight, _) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            product(grad, weight.mT, counts) if of_x else None,
            gradient(grad, x, weight, counts) if of_weight else None,
            None,
        )

    product.register_autograd(backward, setup_context=keep)
    product.register_fake(lambda x, weight, _: x.new_empty(x.shape[0], weight.shape[1]))
    gradient.register_fake(lambda _grad, _x, weight, _: weight.new_empty(weight.shape))
    return product


def _groups(counts: Tensor) -> Iterator[slice]:
    return (slice(*ends) for ends in pairwise(accumulate(counts.tolist(), initial=0)))


def _multiply(left: Tensor, right: Tensor, out: Tensor) -> None:
    if out.dtype == left.dtype:
        torch.mm(left, right.to(left.dtype), out=out)
    else:
        out.copy_(left @ right)


_by_group = by_group_through("by_group", _multiply)
