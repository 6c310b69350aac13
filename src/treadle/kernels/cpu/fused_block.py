"""A decoder block through this folder's C++, with the backward pass written by hand.

It does what a compiler would, without the compiler's time and memory. The norms' outputs and the
gated product are redone, not kept.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from treadle.kernels.cpu import rows
from treadle.kernels.cpu.block_products import Products, heights
from treadle.kernels.cpu.blocked_attention import JoinedAttention
from treadle.kernels.cpu.calls import call
from treadle.model.attention import Cache
from treadle.model.decoder import Attention, Auxiliary, Block, FeedForward
from treadle.model.layers import Linear, RMSNorm
from treadle.model.masks import Mask
from treadle.model.rope import Rotation

_FUSABLE = [Block, Attention, *[Linear] * 4, FeedForward, *[Linear] * 3, RMSNorm, RMSNorm]


def is_fusable(block: nn.Module) -> bool:
    """Only exactly these modules are: a subclass may do what the C++ knows nothing of."""
    types = [type(each) for each in block.modules() if type(each) is not nn.Identity]
    return types == _FUSABLE and not any(map(_has_hooks, block.modules()))


def makeup(block: Block) -> list[object]:
    """What a user's hook may change in a block, and the C++ would not follow."""
    found: list[object] = [block.norms, block.residual_multiplier]
    for each in block.modules():
        if each is not block:  # Sharding and recomputation wrap the block itself.
            found += [v for key, v in vars(each).items() if key[0] != "_" and key != "training"]
            found += [type(each), _has_hooks(each)]
    return found


def _has_hooks(module: nn.Module) -> bool:
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def _is_unchanged(block: Block, as_fused: list[object]) -> bool:
    now = makeup(block)
    return len(now) == len(as_fused) and all(map(operator.is_, now, as_fused))


class _Gate:
    """Has the methods of `JoinedAttention`."""

    def forward(self, both: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        return rows.gate(both), ()

    def backward(self, both: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        rows.gate_backward(both, grad)
        return both, grad


_Mixer = JoinedAttention | _Gate


def fused_forward(
    products: Products,
    block: Block,
    as_fused: list[object],
    x: Tensor,
    rotation: Rotation,
    mask: Mask,
    cache: Cache | None,
) -> Tensor | tuple[Tensor, Auxiliary]:
    """The same as `Block.forward`, which takes over while the block's `makeup` is another."""
    if cache is not None or not _is_unchanged(block, as_fused):
        return Block.forward(block, x, rotation, mask, cache)
    attention, mlp = block.self_attn, block.mlp
    assert isinstance(mlp, FeedForward)

    def add_branch(x: Tensor, norm: RMSNorm, mixer: _Mixer, *layers: Linear) -> Tensor:
        biases = tuple(layer.bias for layer in layers if layer.bias is not None)
        bias = torch.cat(biases, dim=-1).to(products.dtype) if biases else None
        weights = (layer.weight for layer in layers)
        return _add_branch(products, mixer, norm.eps, x, norm.weight.float(), bias, *weights)

    first_norm, second_norm = (getattr(block, name) for name in filter(None, block.norms))
    heads = attention.q_proj.weight.shape[-2] // attention.head_dim
    mixer = JoinedAttention(len(x), x.shape[1], heads, attention.head_dim, rotation, mask)
    projections = attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj
    x = add_branch(x.contiguous(), first_norm, mixer, *projections)
    projections_of_mlp = mlp.gate_proj, mlp.up_proj, mlp.down_proj
    return add_branch(x, second_norm, _Gate(), *projections_of_mlp)


def fused_norm(dtype: torch.dtype, eps: float, x: Tensor, gain: Tensor) -> Tensor:
    """The same as `Operations.norm`, rounded to `dtype`."""
    return _norm(dtype, eps, x, gain)


def _as_rows(x: Tensor, weight: Tensor) -> Tensor:
    """[tokens, width], after a dimension of workers if the weight has one."""
    return x.contiguous().view(*weight.shape[:-2], -1, x.shape[-1])


class _AddBranch(Function):
    """x + mixer(norm(x) @ inward.T + bias) @ outward.T. The last weight is the outward one."""

    @staticmethod
    def forward(
        ctx: Any,
        products: Products,
        mixer: _Mixer,
        eps: float,
        x: Tensor,
        gain: Tensor,
        bias: Tensor | None,
        *weights: Tensor,
    ) -> Tensor:
        *inward, outward = weights
        with products.queue():
            normed = rows.norm(_as_rows(x, outward), gain, eps, products.dtype)
            projected = products.project(normed, *inward)
            if bias is not None:
                call(projected.add_, bias.unsqueeze(-2))
            mixed, kept = mixer.forward(projected)
            total = products.add_projection(x, mixed, outward)
        ctx.settings = products, mixer, eps, len(weights), bias is not None
        ctx.save_for_backward(x, gain, projected, *weights, *kept)
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        products, mixer, eps, weight_count, has_bias = ctx.settings
        x, gain, projected, *others = ctx.saved_tensors
        (*inward, outward), kept = others[:weight_count], others[weight_count:]
        of_total = _as_rows(grad, outward)
        of_branch = of_total.to(products.dtype)
        with products.queue():
            of_mixed = products.project_back(of_branch, outward)
            of_projected, mixed = mixer.backward(projected, of_mixed, *kept)
            of_outward = products.weight_gradient_matmul(of_branch.mT, mixed)
            normed = products.project_back(of_projected, *inward)  # Its gradient, until below.
            of_x, of_gains = rows.norm_backward(_as_rows(x, outward), gain, eps, normed, of_total)
            of_joined = products.weight_gradient_matmul(of_projected.mT, normed)
        of_bias = of_projected.sum(dim=-2) if has_bias else None
        of_weights = *of_joined.split(heights(inward), dim=-2), of_outward
        return None, None, None, of_x.view_as(x), of_gains.sum(dim=-2), of_bias, *of_weights


class _Norm(Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, eps: float, x: Tensor, gain: Tensor) -> Tensor:
        ctx.eps = eps
        ctx.save_for_backward(x, gain)
        return rows.norm(_as_rows(x, gain.unsqueeze(-2)), gain, eps, dtype).view_as(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gain = ctx.saved_tensors
        inputs, spent = (_as_rows(each, gain.unsqueeze(-2)) for each in (x, grad.clone()))
        of_x, of_gains = rows.norm_backward(inputs, gain, ctx.eps, spent, torch.zeros_like(inputs))
        return None, None, of_x.view_as(x), of_gains.sum(dim=-2)


_add_branch: Callable[..., Tensor] = _AddBranch.apply
_norm: Callable[..., Tensor] = _Norm.apply
