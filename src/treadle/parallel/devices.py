"""Which device a rank trains on."""

import os
import socket
from collections.abc import Sequence

import torch

from treadle.errors import InputError
from treadle.model.build import pick_device

_GPU_COUNTS = ("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_TASK", "SLURM_GPUS")
_GPU_NUMBERS = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS")
_ONE_EACH = "Each process needs a GPU of its own: start fewer, as with --nproc."


def rank_device(name: str) -> torch.device:
    """Choose this process's device, and make it CUDA's current one."""
    if name == "auto" and _slurm_job_has_gpus():
        try:
            device = pick_device("cuda")
        except InputError as error:
            raise InputError(
                f"This Slurm job asked for GPUs, and can use none on {socket.gethostname()}. "
                f"{error} To train on CPUs all the same, set train.device=cpu."
            ) from error
    else:
        device = pick_device(name)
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
