"""Which device a rank trains on. Nothing here imports torch until it must."""

import os
import socket
from collections.abc import Sequence
from typing import TYPE_CHECKING

from treadle.errors import InputError

if TYPE_CHECKING:
    import torch

_GPU_COUNTS = ("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_TASK", "SLURM_GPUS")
_GPU_NUMBERS = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS")
_ONE_EACH = "Each process needs a GPU of its own: start fewer, as with --nproc."


def require_device(name: str) -> None:
    """Refuse at once a run that asked for GPUs and has none. Its tokenizing could take hours."""
    if name in ("cuda", "mps") or (name == "auto" and _slurm_job_has_gpus()):
        _pick(name)


def _pick(name: str) -> "torch.device":
    from treadle.devices.choice import pick_device

    if name == "auto" and _slurm_job_has_gpus():
        try:
            return pick_device("cuda")
        except InputError as error:
            raise InputError(
                f"This Slurm job asked for GPUs, and can use none on {socket.gethostname()}. "
                f"{error} To train on CPUs all the same, set train.device=cpu."
            ) from error
    return pick_device(name)


def rank_device(name: str) -> "torch.device":
    """Choose this process's device, and make it CUDA's current one."""
    import torch

    device = _pick(name)
    if device.type != "cuda":
        return device
    index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    count = torch.cuda.device_count()
    if index >= count > 1:
        raise InputError(f"Local rank {index} has no GPU: this node shows {count}. {_ONE_EACH}")
    device = torch.device("cuda", index % count)  # A launcher may show each rank only its own.
    torch.cuda.set_device(device)
    return device


def only_gpu() -> str | None:
    """The host and UUID of the GPU, if this process sees just one, which others may see too."""
    import torch

    if torch.cuda.device_count() > 1:
        return None
    return f"{torch.cuda.get_device_properties(0).uuid} on {socket.gethostname()}"


def refuse_shared_gpus(by_rank: Sequence[str | None]) -> None:
    for rank, gpu in enumerate(by_rank):
        if gpu and (first := by_rank.index(gpu)) < rank:
            raise InputError(f"Ranks {first} and {rank} both have only the GPU {gpu}. {_ONE_EACH}")


def _slurm_job_has_gpus() -> bool:
    counts = (os.environ.get(name, "0").rpartition(":")[2] for name in _GPU_COUNTS)
    return any(map(os.environ.get, _GPU_NUMBERS)) or any(n not in ("", "0") for n in counts)
