"""The versions, devices, compilers and cache that a run would meet here."""

import os
import platform
import re
import shutil
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import torch

from treadle.cache import cache_root
from treadle.devices.gpus import cuda_works, why_no_cuda
from treadle.devices.listing import has_nvidia_gpu
from treadle.host_memory import host_memory_bytes
from treadle.kernels.trials import processor_name
from treadle.planning.memory import GIB
from treadle.version import __version__


@dataclass(frozen=True)
class Machine:
    versions: dict[str, str]
    devices: dict[str, str]
    compilers: dict[str, str | None]
    cache: dict[str, Any]
    problems: list[str]


def describe_machine() -> Machine:
    problems = []
    if not cuda_works() and has_nvidia_gpu():
        problems.append(f"This machine has a GPU that PyTorch cannot use. {why_no_cuda()}")
    cache: dict[str, Any] = {"path": str(cache_root()), "free_gib": None}
    try:
        cache_root().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache_root()).close()
        cache["free_gib"] = round(shutil.disk_usage(cache_root()).free / GIB, 1)
    except OSError as error:
        problems.append(f"The cache cannot be written, so set TREADLE_CACHE: {error}")
    compilers = {
        "C": _version_of(os.environ.get("CC", "gcc")),
        "C++": _version_of(os.environ.get("CXX", "g++")),
    }
    return Machine(_versions(), _devices(), compilers, cache, problems)


def _versions() -> dict[str, str]:
    versions = {
        "treadle": __version__,
        "python": platform.python_version(),
        "system": platform.platform(),
        "torch": str(torch.__version__),
    }
    if torch.version.cuda:
        versions["cuda"] = torch.version.cuda
    names = ["triton"]
    with suppress(metadata.PackageNotFoundError):  # A checkout that is merely on the path.
        needs = [line for line in metadata.requires("treadle") or () if "'dev'" not in line]
        names += [re.split(r"[^\w.-]", line)[0] for line in needs]
    for name in sorted(set(names) - set(versions)):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _devices() -> dict[str, str]:
    devices = {
        "cpu": f"{processor_name()}, {torch.backends.cpu.get_cpu_capability()}, "
        f"{torch.get_num_threads()} threads, {host_memory_bytes() / GIB:.0f} GiB"
    }
    for index in range(torch.cuda.device_count() if cuda_works() else 0):
        gpu = torch.cuda.get_device_properties(index)
        devices[f"cuda:{index}"] = (
            f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / GIB:.0f} GiB"
        )
    if not cuda_works():
        devices["cuda"] = f"none. {why_no_cuda()}"
    if torch.backends.mps.is_available():
        devices["mps"] = "Apple's GPU"
    return devices


def _version_of(compiler: str) -> str | None:
    try:
        said = subprocess.run([compiler, "--version"], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return said.stdout.partition("\n")[0]
