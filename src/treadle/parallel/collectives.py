"""Collectives that autograd can pass through. A sequence is a tensor's second dimension."""

from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

# Renamed in torch 2.13.
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def gather_sequence(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """The ranks' pieces, one after the other."""
    return cast("Tensor", _GatherSequence.apply(x, group))  # type: ignore[no-untyped-call]


def scatter_sequence(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """This rank's piece of the ranks' sum."""
    return cast("Tensor", _ScatterSequence.apply(x, group))  # type: ignore[no-untyped-call]


def all_to_all(
    x: Tensor,
    group: dist.ProcessGroup,
    sent: list[int] | None = None,
    received: list[int] | None = None,
) -> Tensor:
    """Send each rank so many of the rows, by default as many to each."""
    return cast("Tensor", _AllToAll.apply(x, group, sent, received))  # type: ignore[no-untyped-call]


def _gather(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    pieces = [x.new_empty(x.shape) for _ in range(group.size())]
    dist.all_gather(pieces, x.contiguous(), group=group)
    return torch.cat(pieces, dim=1)


def _sum_and_scatter(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    pieces = x.chunk(group.size(), dim=1)
    mine = x.new_empty(pieces[0].shape)
    _reduce_scatter(mine, torch.cat(pieces), group=group)
    return mine


def _trade(
    x: Tensor, group: dist.ProcessGroup, sent: list[int] | None, received: list[int] | None
) -> Tensor:
    output = x.new_empty(len(x) if received is None else sum(received), *x.shape[1:])
    dist.all_to_all_single(output, x.contiguous(), received, sent, group=group)
    return output


class _GatherSequence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return _gather(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _sum_and_scatter(grad, ctx.group), None


class _ScatterSequence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return _sum_and_scatter(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _gather(grad, ctx.group), None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        group: dist.ProcessGroup,
        sent: list[int] | None,
        received: list[int] | None,
    ) -> Tensor:
        ctx.group, ctx.sent, ctx.received = group, sent, received
        return _trade(x, group, sent, received)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _trade(grad, ctx.group, ctx.received, ctx.sent), None, None, None
