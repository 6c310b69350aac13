"""A mixture of experts. Every token goes through all that the router chose for it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.architecture.shape import Shape
from treadle.model.layers import Layer, Linear
from treadle.model.operations import per_worker

ROUTER_LOGITS, CHOSEN_EXPERTS = "router_logits", "chosen_experts"
"""The auxiliary outputs of a block with experts."""
Gating = Callable[[Tensor, Tensor], Tensor]


class Router(Linear):
    """Computes in fp32, since rounding would decide between experts that are nearly tied."""

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.float()
        if self.weight.dim() == 2:
            return F.linear(x.float(), self.weight.float(), bias)
        rows = x.float().reshape(len(self.weight), -1, x.shape[-1])  # Of packed workers.
        logits = (rows @ self.weight.mT).view(*x.shape[:-1], -1)
        return logits if bias is None else per_worker(torch.add, logits, bias)


class GroupedLinear(Layer):
    """A linear layer for each expert. Computes in the type of its input."""

    def __init__(self, experts: int, inputs: int, outputs: int, *, bias: bool = False) -> None:
        super().__init__(experts, outputs, inputs)
        self.bias = nn.Parameter(torch.empty(experts, outputs)) if bias else None

    def multiply(self, rows: Tensor, counts: Tensor) -> Tensor:
        return self.ops.grouped_linear(rows, self.weight.flatten(0, -3), counts)

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        y = self.multiply(rows, counts)
        if self.bias is None:
            return y
        owners = torch.repeat_interleave(counts, output_size=len(rows))
        return y + F.embedding(owners, self.bias.float().flatten(0, -2)).to(y.dtype)


class Experts(nn.Module):
    """The gated MLPs, stacked. They take rows sorted by expert, and how many each one has."""

    def __init__(self, shape: Shape, count: int, gating: Gating) -> None:
        super().__init__()
        self.gate_proj = GroupedLinear(count, shape.width, shape.ffn, bias=shape.mlp_bias)
        self.up_proj = GroupedLinear(count, shape.width, shape.ffn, bias=shape.mlp_bias)
        self.down_proj = GroupedLinear(count, shape.ffn, shape.width, bias=shape.mlp_bias)
        self.gating = gating

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        hidden = self.gating(self.gate_proj(rows, counts), self.up_proj(rows, counts))
        output: Tensor = self.down_proj(hidden, counts)
        return output


class Mixture(nn.Module):
    def __init__(self, shape: Shape, gating: Gating, dtype: torch.dtype) -> None:
        super().__init__()
        assert shape.experts is not None
        self.count, self.active = shape.experts.count, shape.experts.active
        self.renormalizes, self.dtype = shape.experts.renormalize, dtype
        self.gate = Router(shape.width, self.count, bias=shape.experts.router_bias)
        self.experts = Experts(shape, self.count, gating)

    def forward(self, x: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        logits = self.gate(x)
        best, chosen = logits.topk(self.active, dim=-1)
        weights = best.softmax(-1) if self.renormalizes else logits.softmax(-1).gather(-1, chosen)

        groups, count = chosen, self.count
        if self.gate.weight.dim() == 3:  # Packed workers' experts stand one after the other.
            workers = len(self.gate.weight)
            firsts = torch.arange(0, workers * count, count, device=x.device)
            groups, count = chosen.reshape(workers, -1) + firsts[:, None], workers * count
        order = groups.flatten().argsort(stable=True)
        places = torch.empty_like(order).scatter_(
            0, order, torch.arange(len(order), device=x.device)
        )
        rows = _take(x.flatten(0, 1).to(self.dtype), order // self.active, places)
        outputs = _take(self.experts(rows, tally(groups, count)), places, order)
        mixed = (outputs.view(*chosen.shape, -1) * weights[..., None]).sum(dim=-2)
        return mixed, {ROUTER_LOGITS: logits, CHOSEN_EXPERTS: chosen}


def tally(chosen: Tensor, count: int) -> Tensor:
    """How often each expert was chosen. `bincount` would make the host wait for the device."""
    flat = chosen.flatten()
    return flat.new_zeros(count).scatter_add_(0, flat, torch.ones_like(flat))


def _take(x: Tensor, sources: Tensor, places: Tensor) -> Tensor:
    """x[sources], which has each row of x equally often. `places` lists where, row after row."""
    taken: Tensor = _Take.apply(x, sources, places)  # type: ignore[no-untyped-call]
    return taken


class _Take(torch.autograd.Function):
    """Its gradient is gathered too. Autograd would scatter it, on a GPU in no fixed order."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        ctx.copies = len(sources) // len(x)
        return x.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        grad = grad.index_select(0, *ctx.saved_tensors)
        return grad.unflatten(0, (-1, ctx.copies)).sum(1) if ctx.copies > 1 else grad, None, None
