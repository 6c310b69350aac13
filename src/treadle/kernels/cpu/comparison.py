"""Seeing, before a run takes them, that the kernels compute what `model/` says.

They restate the attention and the block in C++. Someone who edits either in Python must get
their edit, and not the restatement.
"""

from dataclasses import replace

import torch
from torch import Tensor

from treadle.architecture.shape import Shape
from treadle.console import note
from treadle.kernels.selection import Kernels
from treadle.model.decoder import Decoder
from treadle.model.loss import Targets

# All else is as in the run, since an edit may depend on the layer or on the distance.
_NARROW = {"width": 32, "heads": 2, "kv_heads": 1, "ffn": 48, "vocab_size": 64}
_MOST_TOKENS = 640
_TOLERANCE = 3e-4  # Of a gradient's norm. Rounding stays under a tenth of this.


def as_far_as_they_agree(kernels: Kernels, shape: Shape, seq_len: int) -> Kernels:
    """`kernels`, without those that depart from the plain model."""
    if not kernels.blocked_attention:
        return kernels
    narrow, length = shape.model_copy(update=_NARROW), min(seq_len, _MOST_TOKENS)
    expected = _gradients(Kernels(), narrow, length)

    def agrees(tried: Kernels) -> bool:
        pairs = zip(_gradients(tried, narrow, length), expected, strict=True)
        return all((found - own).norm() <= _TOLERANCE * own.norm() for found, own in pairs)

    if agrees(Kernels(blocked_attention=True, fused=kernels.fused)):
        return kernels
    note("The model differs from what the CPU's fused kernels compute, so they are left out.")
    keeps_attention = kernels.fused and agrees(Kernels(blocked_attention=True))
    return replace(kernels, fused=False, blocked_attention=keeps_attention)


@torch.enable_grad()
def _gradients(kernels: Kernels, shape: Shape, length: int) -> list[Tensor]:
    """In fp32, where rounding cannot hide an edit."""
    model, generator = Decoder(shape), torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        mean = float(model.table[name].start == "ones")
        parameter.data.normal_(mean, 0.1, generator=generator)
    kernels.install(model)
    tokens = torch.randint(shape.vocab_size, (1, length), generator=generator)
    model(tokens, None, Targets.of(tokens.roll(-1, 1).numpy())).sum().backward()
    return [torch.zeros(1) if p.grad is None else p.grad for p in model.parameters()]
