"""The NVIDIA GPUs of this machine, found without torch, which would need a CUDA context."""

import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

_NO_DEVICE = ("", "-1", "NoDevFiles")


def visible_gpus() -> list[str]:
    """The GPUs that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in map(str.strip, chosen.split(",")) if name not in _NO_DEVICE]
    return _listed_gpus()


def are_gpus_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in _NO_DEVICE


@cache
def has_nvidia_gpu() -> bool:
    """Whether there is one that the user has not hidden, whatever PyTorch thinks of it."""
    if are_gpus_hidden():
        return False
    # The device file is there also when a broken driver keeps nvidia-smi from listing it.
    files = Path("/dev").glob("nvidia[0-9]*")
    return any(os.access(file, os.R_OK) for file in files) or bool(_listed_gpus())


def _listed_gpus() -> list[str]:
    if shutil.which("nvidia-smi") is None:
        return []
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    return answer.stdout.split() if answer.returncode == 0 else []
