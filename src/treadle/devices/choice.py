"""Choosing a device and a precision, and telling when its memory has run out."""

from functools import cache

import torch

from treadle.console import warn
from treadle.devices.gpus import cuda_works, why_no_cuda
from treadle.devices.listing import has_nvidia_gpu
from treadle.errors import InputError


def pick_device(name: str = "auto") -> torch.device:
    if name == "cpu":
        return torch.device(name)
    available = {"cuda": cuda_works(), "mps": torch.backends.mps.is_available(), "cpu": True}
    names = [kind for kind, present in available.items() if present]
    if name == "auto":
        if not available["cuda"] and has_nvidia_gpu():
            _tell_of_unused_gpu()
        return torch.device(names[0])
    if available["cuda"]:
        names += [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name not in names and name.removesuffix(":0") not in names:
        lines = [f"PyTorch finds no '{name}' device here. Choose auto, or: {', '.join(names)}."]
        if name.startswith("cuda") and not available["cuda"]:
            lines += ["This machine has a GPU that it cannot use."] if has_nvidia_gpu() else []
            lines.append(why_no_cuda())
        raise InputError(" ".join(lines))
    return torch.device(name)


@cache
def _tell_of_unused_gpu() -> None:
    warn(f"this machine has a GPU that PyTorch cannot use, so it takes the CPU. {why_no_cuda()}")


def pick_dtype(device: torch.device, precision: str = "auto") -> torch.dtype:
    """`auto` is bf16 only where the hardware computes in it; emulating it is slower than fp32."""
    if precision not in ("auto", "fp32", "bf16"):
        raise InputError(f"The precision must be auto, fp32 or bf16, not '{precision}'.")
    bf16 = _has_bf16(device) if precision == "auto" else precision == "bf16"
    return torch.bfloat16 if bf16 else torch.float32


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if device.type == "cpu":
        return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())
    return False


def is_out_of_memory(error: Exception) -> bool:
    # On CPU and MPS, and from cuBLAS and cuDNN, torch raises a plain RuntimeError.
    signs = ["out of memory", "can't allocate memory", "not enough memory"]
    signs += ["_STATUS_ALLOC_FAILED", "_DEVICE_ALLOCATION_FAILED"]
    is_typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return is_typed or any(sign in str(error) for sign in signs)
