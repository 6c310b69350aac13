"""Slurm's own commands. None of those used here needs the accounting database."""

import os
import re
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from treadle.errors import InputError, TreadleError

_TIMEOUT_SECONDS = 300
_MOST_NAMES_IN_A_QUERY = 500

# Defaults from the user's profile would hide jobs from a query, and what describes the job or the
# rank that we run in must not describe the one that we submit.
_NOT_INHERITED = re.compile(
    r"(SQUEUE|SCANCEL|SRUN|SLURMD|PMIX?|TORCHELASTIC)_.*|SLURM_(?!CONF|JWT|CLUSTERS).*"
    r"|(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|(CUDA|ROCR)_VISIBLE_DEVICES"
)

_NEVER_STARTS = re.compile(
    r"Partition(TimeLimit|NodeLimit|Config)|\w+PerJob(Limit)?|BadConstraints|Invalid(Account|QOS)"
)


class SlurmError(TreadleError):
    """One of Slurm's commands failed."""


@dataclass(frozen=True)
class QueuedJob:
    """A job that waits, runs, or is being cleaned up after."""

    id: str
    state: str
    """As Slurm names it: PENDING, RUNNING, COMPLETING, ..."""
    reason: str
    """Why it waits, or `None`."""
    restarts: int
    """How often it has been requeued."""

    @property
    def obstacle(self) -> str | None:
        """For a job that Slurm has accepted and will never start, what to tell the user."""
        if not _NEVER_STARTS.fullmatch(self.reason):
            return None
        return (
            f"job {self.id} cannot start as it is: Slurm says {self.reason}. Cancel it, and ask "
            "for less --time or fewer --nodes or --gpus, or for another --partition or --account."
        )


def call(*command: str) -> str:
    """The output of one of Slurm's commands."""
    environment = {k: v for k, v in os.environ.items() if not _NOT_INHERITED.fullmatch(k)}
    try:
        done = subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
        )
    except FileNotFoundError as error:
        raise InputError(
            f"Slurm's `{command[0]}` is not on the PATH. Run this on a cluster's login node."
        ) from error
    except subprocess.TimeoutExpired as error:
        raise SlurmError(f"{command[0]} gave no answer in {_TIMEOUT_SECONDS} seconds.") from error
    if done.returncode:
        raise SlurmError(done.stderr.strip() or f"{command[0]} exited with {done.returncode}.")
    return done.stdout


def queued_jobs(names: Iterable[str]) -> dict[str, QueuedJob]:
    """Those of the named jobs that have not ended, in one query. An array counts as one job."""
    wanted = set(names)
    if not wanted:
        return {}
    only = [f"--name={','.join(sorted(wanted))}"] if len(wanted) <= _MOST_NAMES_IN_A_QUERY else []
    columns = "--Format=ArrayJobID:|,State:|,RestartCnt:|,Name:|,Reason:"
    jobs = {}
    for line in call("squeue", "--all", "--noheader", columns, *only).splitlines():
        match = re.fullmatch(r"(\d+)\|(\w+)\|(\d+)\|([^|]*)\|(.*)", line.strip())
        if match and match[4] in wanted:
            jobs[match[4]] = QueuedJob(match[1], match[2], match[5], int(match[3]))
    return jobs


def cancel_jobs(ids: Sequence[str]) -> None:
    if ids:
        call("scancel", "--quiet", *ids)


def describe(kind: str, name: str) -> dict[str, str]:
    """The one-word fields of `scontrol show job ID` or `scontrol show node NAME`."""
    pairs = re.findall(r"(?<!\S)(\w+)=(\S*)", call("scontrol", "--oneliner", "show", kind, name))
    return dict(reversed(pairs))  # Free text, such as a path, comes last and must not win.
