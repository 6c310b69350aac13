"""Stand-ins for `Operations.linear` that multiply through another library."""

from typing import Any, Literal

import torch
from torch import Tensor

from treadle.kernels.cpu.matmul import own_matmul
from treadle.kernels.cpu.onednn import onednn_matmul
from treadle.model.grouped import by_group_through

Library = Literal["own", "onednn", "mixed"]
"""`mixed` is oneDNN but for the weight's gradient, for which that would copy a transpose."""


@torch.library.custom_op("treadle::matmul", mutates_args=())
def _opaque_matmul(left: Tensor, right: Tensor, library: str) -> Tensor:
    """Hidden from the compiler, which would lay the operands out anew."""
    return own_matmul(left, right) if library == "own" else onednn_matmul(left, right).contiguous()


@_opaque_matmul.register_fake
def _(left: Tensor, right: Tensor, library: str) -> Tensor:
    return left.new_empty(*left.shape[:-1], right.shape[-1])


def _keep_operands(ctx: Any, inputs: tuple[Tensor, Tensor, str], output: Tensor) -> None:
    *operands, ctx.library = inputs
    ctx.save_for_backward(*operands)


def _matmul_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (left, right), library = ctx.saved_tensors, ctx.library
    of_left = _opaque_matmul(grad, right.mT, library) if ctx.needs_input_grad[0] else None
    if not ctx.needs_input_grad[1]:
        return of_left, None, None
    of_weight = grad.mT @ left if library == "mixed" else _opaque_matmul(grad.mT, left, library)
    return of_left, of_weight.mT, None


_opaque_matmul.register_autograd(_matmul_backward, setup_context=_keep_operands)


def _own_into(left: Tensor, right: Tensor, out: Tensor) -> None:
    own_matmul(left, right if right.dtype == torch.float32 else right.to(left.dtype), out=out)


own_grouped_linear = by_group_through("own_by_group", _own_into)


def library_linear(x: Tensor, weight: Tensor, library: Library) -> Tensor:
    rows = x.reshape(*weight.shape[:-2], -1, x.shape[-1])
    output: Tensor = _opaque_matmul(rows, weight.mT, library)
    return output.view(*x.shape[:-1], -1)


def own_linear(x: Tensor, weight: Tensor) -> Tensor:
    return library_linear(x, weight, "own")


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    return library_linear(x, weight, "onednn")


def mixed_linear(x: Tensor, weight: Tensor) -> Tensor:
    return library_linear(x, weight, "mixed")
