"""What a job asks of the cluster."""

import math
import os
import re
from dataclasses import dataclass, replace
from importlib import metadata
from typing import Self

from treadle.console import warn
from treadle.errors import InputError

DEFAULT_GRACE_SECONDS = 300
_MAX_GRACE_SECONDS = 65535  # Slurm keeps it in 16 bits.
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_OWN_OPTIONS = {
    "partition": "use --partition",
    "account": "use --account",
    "nodes": "use --nodes",
    "gpus-per-node": "use --gpus",
    "gpus": "use --gpus, which counts for each node",
    "time": "use --time",
    "cpus-per-task": "use --cpus",
    "ntasks": "use --nodes with --gpus or --nproc",
    "ntasks-per-node": "use --nproc",
    "signal": "use --grace",
    "job-name": "treadle finds a folder's job by the name that it gave it",
    "clusters": "treadle looks for its jobs on this cluster; log in to the other one",
    "no-requeue": "the job continues by requeueing itself",
    "output": "the log goes into the job's folder",
    "array": "treadle makes its own arrays",
    "wrap": "treadle writes the script",
    "quiet": "treadle reads the job's id from sbatch's output, and shows none of the rest",
    "test-only": "use --dry-run",
    "wait": "the command returns once the job is queued",
    **dict.fromkeys(("help", "usage", "version"), "it would submit nothing"),
}
_GPU_OPTIONS = ("--gres=gpu", "--gpus-per")
_MEMORY_OPTIONS = ("--mem=", "--mem-per-")
_MEMORY_VARIABLES = ("SBATCH_MEM_PER_NODE", "SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU")
_ABOUT_WHOLE_JOB = ("--nodelist", "--exclusive", "--dependency", "--begin", "--mail-")


@dataclass(frozen=True)
class SlurmOptions:
    """What a job asks of Slurm. None leaves a choice to the cluster."""

    partition: str | None = None
    account: str | None = None
    nodes: int = 1
    gpus: int | None = None
    """On each node."""
    nproc: int | None = None
    """Processes on each node. Default: one for each GPU."""
    cpus: int | None = None
    """For each process."""
    time: str | None = None
    """The limit of one attempt: `4h`, or any form that sbatch takes."""
    grace: int | None = None
    """How many seconds before the limit a run starts to save."""
    extra: tuple[str, ...] = ()
    """Further options of sbatch, each as `--name=value` or `--name`."""

    def __post_init__(self) -> None:
        for name in ("nodes", "gpus", "nproc", "cpus", "grace"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise InputError(f"--{name} must be at least 1, not {value}.")
        for option in self.extra:
            _check_extra(option)
            if option.startswith(_GPU_OPTIONS) and not (self.gpus or self.nproc):
                raise InputError(f"With {option}, say with --nproc how many GPUs a node then has.")
        if self.gpus and self.nproc and self.nproc > self.gpus:
            raise InputError(f"--nproc {self.nproc} needs as many GPUs, and --gpus is {self.gpus}.")
        if self.grace_seconds >= min(self.time_seconds or math.inf, _MAX_GRACE_SECONDS):
            raise InputError(
                f"--grace {self.grace} leaves no time to train. It must be shorter than --time, "
                f"and under {_MAX_GRACE_SECONDS} seconds."
            )

    @property
    def processes_per_node(self) -> int:
        return self.nproc or self.gpus or 1

    @property
    def processes(self) -> int:
        return self.nodes * self.processes_per_node

    @property
    def time_seconds(self) -> int | None:
        return None if self.time is None else parse_time(self.time)

    @property
    def grace_seconds(self) -> int:
        limit = self.time_seconds or math.inf
        return self.grace or int(min(DEFAULT_GRACE_SECONDS, limit / 4))

    @property
    def has_gpus(self) -> bool:
        return bool(self.gpus) or any(option.startswith(_GPU_OPTIONS) for option in self.extra)

    @property
    def has_memory(self) -> bool:
        """Whether the user has said how much memory the job gets."""
        in_options = any(option.startswith(_MEMORY_OPTIONS) for option in self.extra)
        return in_options or any(map(os.environ.get, _MEMORY_VARIABLES))

    def warn_of_cpu_training(self) -> None:
        """Warn of a job without GPUs, which would otherwise show only after the queue."""
        if not self.has_gpus:
            warn(
                "no GPU was asked for. Add --gpus N, unless you mean to train on CPUs or your "
                "nodes give their GPUs unasked."
            )

    def check_device(self, device: str, *, is_dry_run: bool = False) -> None:
        """Refuse a job that would wait for GPUs only to find that it cannot use them."""
        if self.has_gpus and device == "cpu":
            warn("train.device is cpu, so the job's GPUs will stay idle.")
        elif (self.has_gpus or device == "cuda") and metadata.version("torch").endswith("+cpu"):
            problem = "torch was built without CUDA, so the job could not use its GPUs. Replace it."
            if not is_dry_run:
                raise InputError(f"This {problem}")
            warn(f"this {problem}")

    def for_one_process(self) -> Self:
        """The same queue and account for a side job on one device."""
        kept = (option for option in self.extra if not option.startswith(_ABOUT_WHOLE_JOB))
        extra = tuple(re.sub(r"^(--gres=gpu[^,]*:)\d+\b", r"\g<1>1", option) for option in kept)
        return replace(self, nodes=1, nproc=1, gpus=self.gpus and 1, extra=extra)

    def sbatch_arguments(self) -> list[str]:
        seconds = self.time_seconds
        values = {
            "partition": self.partition,
            "account": self.account,
            "nodes": self.nodes,
            "ntasks-per-node": self.processes_per_node,
            "gpus-per-node": self.gpus,
            "cpus-per-task": self.cpus,
            "time": seconds and f"{seconds // 3600}:{seconds // 60 % 60:02}:00",
        }
        return [f"--{name}={value}" for name, value in values.items() if value] + list(self.extra)


def parse_time(text: str) -> int:
    """A time limit in seconds, rounded up to whole minutes as Slurm does."""
    seconds = 0.0
    if match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([smhd])", text):
        seconds = float(match[1]) * _UNITS[match[2]]
    elif match := re.fullmatch(r"(?:(\d{1,9})-)?(\d{1,9}(?::\d{1,9}){0,2})", text):
        parts = [int(part) for part in match[2].split(":")]
        units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
        seconds = int(match[1] or 0) * 86400 + sum(map(int.__mul__, parts, units))
    if not seconds:
        raise InputError(f"--time '{text}' is not a limit. Write 90m, 4h, 3:30:00 or 2-00:00:00.")
    return math.ceil(seconds / 60) * 60


def _check_extra(option: str) -> None:
    match = re.fullmatch(r"--([a-z][\w-]*)(=.*)?", option)
    if match is None:
        raise InputError(
            f"--sbatch {option!r} is not one long option of sbatch. Write --sbatch=--qos=high, "
            "and repeat the flag for each option."
        )
    # sbatch takes the start of an option's name for the option.
    if name := min((n for n in _OWN_OPTIONS if n.startswith(match[1])), key=len, default=None):
        raise InputError(f"--sbatch cannot set --{name}: {_OWN_OPTIONS[name]}.")
