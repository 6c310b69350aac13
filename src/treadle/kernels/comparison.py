"""Holding a run's CPU kernels against `model/`.

They restate its operations and its block. Someone who edits either in Python must get their
edit, and not the restatement.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from treadle.architecture.shape import Shape
from treadle.kernels.checks import agrees
from treadle.kernels.selection import Kernels
from treadle.model.decoder import Decoder
from treadle.model.loss import Targets

# All else is as in the run, since an edit may depend on the layer or on the distance.
_NARROW = {"width": 32, "heads": 2, "kv_heads": 1, "ffn": 48, "vocab_size": 64}
_TOLERANCE = 3e-4  # Of a gradient's norm. Rounding stays under a tenth of this.


def as_far_as_they_agree(
    kernels: Kernels, shape: Shape, seq_len: int, *, masked: bool = False
) -> Kernels:
    """`kernels`, without those that depart from the plain model."""
    if not (kernels.blocked_attention or kernels.own_products or kernels.onednn):
        return kernels
    gradients = partial(_gradients, shape.model_copy(update=_NARROW), seq_len, masked)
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


@torch.enable_grad()
def _gradients(shape: Shape, length: int, masked: bool, kernels: Kernels | None) -> list[Tensor]:
    """The loss too. In fp32, where rounding cannot hide an edit."""
    model, generator = Decoder(shape), torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        mean = float(model.table[name].start == "ones")
        parameter.data.normal_(mean, 0.1, generator=generator)
    if kernels is not None:
        kernels.install(model, "cpu")
    tokens = torch.randint(shape.vocab_size, (1, length), generator=generator)
    targets = Targets.of(tokens.roll(-1, 1).numpy())
    loss = model(tokens, None, targets)
    if masked:
        short_then_long = (torch.arange(length) > length // 16).long()[None]
        loss = loss + model(tokens, short_then_long, targets)
    loss.sum().backward()
    return [loss, *(torch.zeros(1) if p.grad is None else p.grad for p in model.parameters())]
