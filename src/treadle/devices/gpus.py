"""Why PyTorch cannot use the GPU of this machine."""

import os

import torch

from treadle.devices.listing import are_gpus_hidden


def cuda_works() -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_capability() >= _oldest_supported()


def why_no_cuda() -> str:
    if not torch.backends.cuda.is_built():
        return f"PyTorch {torch.__version__} is a build without CUDA. Install one with it."
    if are_gpus_hidden():
        return f"CUDA_VISIBLE_DEVICES is '{os.environ['CUDA_VISIBLE_DEVICES']}', which hides all."
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return f"PyTorch {torch.__version__} says: {error}"
    (major, minor), (oldest, tenths) = torch.cuda.get_device_capability(), _oldest_supported()
    return (
        f"The GPU has compute capability {major}.{minor}, and PyTorch {torch.__version__} starts "
        f"at {oldest}.{tenths}. Install a build for an older CUDA."
    )


def _oldest_supported() -> tuple[int, int]:
    """Of the architectures that this build has kernels for, such as sm_75 and sm_90a."""
    names = [name for name in torch.cuda.get_arch_list() if name.startswith("sm_")]
    return divmod(min((int(name[3:].rstrip("af")) for name in names), default=0), 10)
