"""The ways in which a run on this machine may depart from plain fp32 on the CPU."""

import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from treadle.devices.choice import pick_dtype
from treadle.devices.gpus import cuda_works
from treadle.kernels.selection import Kernels
from treadle.training.choices import has_flex_attention
from treadle.transforms.float8 import has_float8

HEAD_DIM = 64
_FUSED = Kernels(blocked_attention=True, fused=True)


@dataclass(frozen=True)
class FastPath:
    name: str
    device: str
    precision: str
    kernels: Kernels = Kernels()  # noqa: RUF009 It is frozen.
    compile: bool = False
    float8: bool = False
    masked: tuple[bool, ...] = (False, True)
    """For each pass of a step, whether it has a document mask. Each kind compiles apart."""
    generates: bool = False
    """Whether it is tried by generating, and not by training."""
    graphed: bool = False
    levels: int | None = None
    workers: int = 1
    padded: bool = False
    """Whether it trains on examples, which a compiled run lays end to end and pads."""
    backs_off: bool = False
    """Whether memory runs out in the first step, which is then taken in smaller passes."""


def fast_paths() -> list[FastPath]:
    """The compiled ones come first, since they take longest."""
    paths = [*_on_cuda(), *_on_cpu()] if cuda_works() else list(_on_cpu())
    if torch.backends.mps.is_available():
        paths.append(FastPath("plain", "mps", "fp32"))
    for kind in dict.fromkeys(path.device for path in paths):
        precisions = _precisions(torch.device(kind))
        paths += [FastPath("generation", kind, each, generates=True) for each in precisions]
    return sorted(paths, key=lambda path: not path.compile)


def _on_cuda() -> Iterator[FastPath]:
    device = torch.device("cuda")
    precisions = _precisions(device)
    yield from (FastPath("plain", "cuda", precision) for precision in precisions)
    yield FastPath("few levels", "cuda", precisions[-1], levels=17)
    yield FastPath("packed workers", "cuda", precisions[-1], workers=2)
    yield FastPath("CUDA graph", "cuda", precisions[-1], graphed=True)
    yield FastPath("backing off", "cuda", precisions[-1], backs_off=True)
    kernels = Kernels(triton_loss=True)
    yield FastPath("Triton loss", "cuda", precisions[-1], kernels)
    compiled = FastPath("compiled", "cuda", precisions[-1], kernels, compile=True, masked=(False,))
    yield compiled
    if has_flex_attention(device, HEAD_DIM):
        yield FastPath("FlexAttention", "cuda", precisions[-1], Kernels(flex_attention=True))
        kernels = replace(kernels, flex_attention=True)
    masked = replace(compiled, name="compiled with a mask", kernels=kernels, masked=(True,))
    yield masked
    if kernels.flex_attention:
        yield replace(masked, name="padded lengths", padded=True)
    if has_float8(device) and importlib.util.find_spec("torchao"):
        yield replace(masked, name="compiled float8", float8=True)


def _on_cpu() -> Iterator[FastPath]:
    precisions = _precisions(torch.device("cpu"))
    yield FastPath("oneDNN", "cpu", "fp32", Kernels(onednn=True))
    for precision in precisions:
        if precision != "fp32":
            yield FastPath("plain", "cpu", precision)
        yield FastPath("own products", "cpu", precision, Kernels(own_products=True))
        yield FastPath("blocked attention", "cpu", precision, Kernels(blocked_attention=True))
        yield FastPath("fused", "cpu", precision, _FUSED)
        yield FastPath("fused, own products", "cpu", precision, replace(_FUSED, own_products=True))
    blocked = Kernels(blocked_attention=True)
    yield FastPath("compiled", "cpu", precisions[-1], blocked, compile=True, masked=(True,))


def _precisions(device: torch.device) -> list[str]:
    return ["fp32", "bf16"] if pick_dtype(device) == torch.bfloat16 else ["fp32"]
