"""Holding a run's kernels against `model/`.

They restate its operations and its block. Someone who edits either in Python must get their
edit, and not the restatement. A GPU's kernels also depend on its driver and its compiler.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from treadle.architecture.experts import Experts
from treadle.architecture.shape import Shape
from treadle.kernels.checks import agrees
from treadle.kernels.compiling import compiled
from treadle.kernels.cuda.operations import TritonLossOperations
from treadle.kernels.selection import Kernels
from treadle.model.decoder import Decoder
from treadle.model.loss import Targets
from treadle.model.operations import Operations

# All else is as in the run, since an edit may depend on the layer or on the distance.
_NARROW = {"width": 32, "heads": 2, "kv_heads": 1, "ffn": 48, "vocab_size": 64}
_TOLERANCE = 3e-4  # Of a gradient's norm. Rounding stays under a tenth of this.
_GPU_TOLERANCE = 0.15  # In the run's own type. Rounding to bf16 comes to a third of this.
_LOGITS_TOLERANCE = 4e-3  # One rounding to bf16.
_GPU_TOKENS = 400  # Whole and partial blocks of FlexAttention's mask.


def _narrowed(shape: Shape, **sizes: int) -> Shape:
    """All its experts are active, since a near tie in routing would pass for a fault."""
    experts = shape.experts and Experts(count=2, active=2, pattern="E")
    return shape.model_copy(update={**_NARROW, **sizes, "experts": experts})


def as_far_as_they_agree(
    kernels: Kernels, shape: Shape, seq_len: int, *, masked: bool = False
) -> Kernels:
    """`kernels`, without those that depart from the plain model."""
    if not (kernels.blocked_attention or kernels.own_products or kernels.onednn):
        return kernels
    masks = (False, True) if masked else (False,)
    narrow = _narrowed(shape)
    # In fp32, where rounding cannot hide an edit.
    gradients = partial(_gradients, narrow, seq_len, masks, torch.float32, torch.device("cpu"))
    expected = gradients(None)

    def holds(name: str, tried: Kernels) -> bool:
        return agrees(name, partial(gradients, tried), expected, _TOLERANCE)

    if kernels.fused and holds("the CPU's fused block", kernels):
        return kernels
    matmuls = replace(kernels, fused=False, blocked_attention=False)
    if matmuls != Kernels() and not holds("the CPU's matmul kernel", matmuls):
        matmuls = Kernels()
    attention = replace(matmuls, blocked_attention=True)
    if kernels.blocked_attention and holds("the CPU's attention kernel", attention):
        return attention
    return matmuls


def as_far_as_they_agree_on_gpu(
    kernels: Kernels,
    shape: Shape,
    dtype: torch.dtype,
    device: torch.device,
    *,
    compiles: bool,
    masked: bool,
) -> tuple[Kernels, bool]:
    """`kernels` and `compiles`, without what departs from the plain model on this device."""
    if kernels.triton_loss:
        is_right = triton_loss_agrees(shape.vocab_size, shape.logit_cap, dtype, device)
        kernels = replace(kernels, triton_loss=is_right)
    if not (compiles or kernels.flex_attention):
        return kernels, False
    # Attention's kernels depend on the heads, so those stay as they are.
    narrow = _narrowed(shape, layers=1, heads=shape.heads, kv_heads=shape.kv_heads)
    gradients = partial(_gradients, narrow, _GPU_TOKENS, (masked,), dtype, device)
    expected = gradients(None)

    def holds(name: str, *, flex: bool, compiles: bool) -> bool:
        fast = partial(gradients, Kernels(flex_attention=flex), compiles=compiles)
        return agrees(name, fast, expected, _GPU_TOLERANCE)

    flex = kernels.flex_attention
    name = "FlexAttention in compiled blocks" if flex else "compiled blocks"
    if compiles and holds(name, flex=flex, compiles=True):
        return kernels, True
    if not flex or holds("FlexAttention", flex=True, compiles=False):
        return kernels, False
    compiles = compiles and holds("compiled blocks", flex=False, compiles=True)
    return replace(kernels, flex_attention=False), compiles


def triton_loss_agrees(
    vocab_size: int, cap: float | None, dtype: torch.dtype, device: torch.device
) -> bool:
    generator = torch.Generator().manual_seed(0)
    spreads = torch.tensor([0.01, 1.0, 4.0, 30.0])[:, None]
    logits = (torch.randn(4, vocab_size, generator=generator) * spreads).to(device, dtype)

    def results(ops: Operations) -> list[Tensor]:
        powers, tops, sums = ops.exponentiate(logits.clone(), cap)
        only_tops, only_sums = ops.sum_exponentials(logits.clone(), cap)
        return [*powers, tops, *sums, only_tops, *only_sums]  # Row by row: their sizes differ.

    fast = partial(results, TritonLossOperations(flex_attention=False))
    return agrees("the Triton loss", fast, results(Operations()), _LOGITS_TOLERANCE)


@torch.enable_grad()
def _gradients(
    shape: Shape,
    length: int,
    masks: tuple[bool, ...],
    dtype: torch.dtype,
    device: torch.device,
    kernels: Kernels | None,
    *,
    compiles: bool = False,
) -> list[Tensor]:
    """The loss too."""
    model, generator = Decoder(shape, dtype), torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        mean = float(model.table[name].start == "ones")
        parameter.data.normal_(mean, 0.1, generator=generator)
    model.to(device)
    if kernels is not None:
        kernels.install(model, device.type)
    for block in model.blocks if compiles else ():
        block.forward = compiled(block.forward)  # type: ignore[method-assign]
    tokens = torch.randint(shape.vocab_size, (1, length), generator=generator).to(device)
    positions = torch.arange(length, device=device)
    targets = Targets(positions, tokens[0].roll(-1), (length,), (1.0,))
    short_then_long = (positions > length // 16).long()[None]
    loss = torch.cat([model(tokens, short_then_long if has else None, targets) for has in masks])
    loss.sum().backward()
    return [loss, *(loss.new_zeros(1) if p.grad is None else p.grad for p in model.parameters())]
