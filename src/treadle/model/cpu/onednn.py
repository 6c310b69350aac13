"""fp32 products through oneDNN. PyTorch sends only bf16 there by itself."""

from typing import Any

import torch
from torch import Tensor

from treadle.model.layers import linear


def onednn_matmul(left: Tensor, right: Tensor) -> Tensor:
    if left.dim() == 3:  # PyTorch offers only oneDNN's single product.
        return torch.stack(list(map(onednn_matmul, left, right)))
    # oneDNN copies a transposed left operand but not a right one, so the smaller goes left.
    if not left.is_contiguous() and left.numel() > right.numel():
        return onednn_matmul(right.T.contiguous(), left.T).T
    if not (right.is_contiguous() or right.T.is_contiguous()):
        right = right.contiguous()
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return product


@torch.library.custom_op("treadle::onednn_matmul", mutates_args=())
def _opaque_matmul(left: Tensor, right: Tensor, mixed: bool) -> Tensor:
    """Hidden from the compiler, which would lay the operands out anew."""
    return onednn_matmul(left, right).contiguous()


@_opaque_matmul.register_fake
def _(left: Tensor, right: Tensor, mixed: bool) -> Tensor:
    return left.new_empty(*left.shape[:-1], right.shape[-1])


def _keep_operands(ctx: Any, inputs: tuple[Tensor, Tensor, bool], output: Tensor) -> None:
    *operands, ctx.mixed = inputs
    ctx.save_for_backward(*operands)


def _matmul_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    left, right = ctx.saved_tensors
    of_left = _opaque_matmul(grad, right.mT, ctx.mixed) if ctx.needs_input_grad[0] else None
    if not ctx.needs_input_grad[1]:
        return of_left, None, None
    return of_left, (grad.mT @ left if ctx.mixed else _opaque_matmul(grad.mT, left, False)).mT, None


_opaque_matmul.register_autograd(_matmul_backward, setup_context=_keep_operands)


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    return linear(x, weight, lambda left, right: _opaque_matmul(left, right, False))


def mixed_linear(x: Tensor, weight: Tensor) -> Tensor:
    """The weight's gradient stays with the default library, which need not copy a transpose."""
    return linear(x, weight, lambda left, right: _opaque_matmul(left, right, True))
