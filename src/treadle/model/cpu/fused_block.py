"""A decoder block through this folder's C++, with the backward pass written by hand.

It does what a compiler would, without the compiler's time and memory. The norms' outputs and the
gated product are redone, not kept.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from treadle.model.attention import Cache, Mask, Rotation
from treadle.model.cpu import rows
from treadle.model.cpu.block_products import Products, heights
from treadle.model.cpu.blocked_attention import rotate_and_attend
from treadle.model.decoder import Block
from treadle.model.layers import Linear, RMSNorm


def fused_forward(
    products: Products, block: Block, x: Tensor, rotation: Rotation, mask: Mask, cache: Cache | None
) -> Tensor:
    """The same as `Block.forward`, which takes over where a layer's hook must see it called."""
    attention, mlp = block.self_attn, block.mlp
    if cache is not None or attention.q_proj._forward_hooks:
        return Block.forward(block, x, rotation, mask, cache)

    def project(x: Tensor, norm: RMSNorm, *layers: Linear) -> tuple[Tensor, Tensor]:
        weights = (layer.weight for layer in layers)
        x, y = _normed_product(products, norm.eps, x, norm.weight.float(), *weights)
        if biases := tuple(layer.bias for layer in layers if layer.bias is not None):
            y = y + torch.cat(biases, dim=-1).to(y.dtype).unsqueeze(-2)
        return x, y

    x = x.contiguous()
    x, y = project(x, block.input_layernorm, attention.q_proj, attention.k_proj, attention.v_proj)
    heads = attention.q_proj.weight.shape[-2] // attention.head_dim
    attended = rotate_and_attend(
        y.view(*x.shape[:2], -1, attention.head_dim), heads, rotation, mask
    )
    x = _add_product(products, x, attended.view(*y.shape[:-1], -1), attention.o_proj.weight, False)
    x, y = project(x, block.post_attention_layernorm, mlp.gate_proj, mlp.up_proj)
    return _add_product(products, x, y, mlp.down_proj.weight, True)


def _as_rows(x: Tensor, weight: Tensor) -> Tensor:
    """[tokens, width], after a dimension of workers if the weight has one."""
    return x.contiguous().view(*weight.shape[:-2], -1, x.shape[-1])


class _NormedProduct(Function):
    """`x` itself, so that all of its gradient arrives here, and norm(x) @ weights.T."""

    @staticmethod
    def forward(
        ctx: Any, products: Products, eps: float, x: Tensor, gain: Tensor, *weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.products, ctx.eps = products, eps
        ctx.save_for_backward(x, gain, *weights)
        normed = rows.norm(_as_rows(x, weights[0]), gain, eps, products.dtype)
        return x, products.project(normed, *weights)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_residual: Tensor, grad: Tensor) -> tuple[Tensor | None, ...]:
        products, (x, gain, *weights) = ctx.products, ctx.saved_tensors
        normed = products.project_back(grad, *weights)  # Its gradient, until below.
        inputs, of_residual = _as_rows(x, weights[0]), _as_rows(of_residual, weights[0])
        of_x, of_gain = rows.norm_backward(inputs, gain, ctx.eps, normed, of_residual)
        of_joined = products.weight_gradient_matmul(grad.mT, normed)
        of_weights = of_joined.split(heights(weights), dim=-2)
        return None, None, of_x.view_as(x), of_gain, *of_weights


class _AddProduct(Function):
    """x + y @ weight.T, or x + gate(y) @ weight.T."""

    @staticmethod
    def forward(
        ctx: Any, products: Products, x: Tensor, y: Tensor, weight: Tensor, is_gated: bool
    ) -> Tensor:
        ctx.products, ctx.is_gated = products, is_gated
        ctx.save_for_backward(y, weight)
        return products.add_projection(x, rows.gate(y) if is_gated else y, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        products, (y, weight) = ctx.products, ctx.saved_tensors
        of_branch = _as_rows(grad, weight).to(products.dtype)
        of_y = products.project_back(of_branch, weight)
        if ctx.is_gated:
            rows.gate_backward(y, of_y)
            y, of_y = of_y, y
        return None, grad, of_y, products.weight_gradient_matmul(of_branch.mT, y), None


_normed_product: Callable[..., tuple[Tensor, Tensor]] = _NormedProduct.apply
_add_product: Callable[..., Tensor] = _AddProduct.apply
