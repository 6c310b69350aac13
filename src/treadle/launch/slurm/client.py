"""Slurm's own commands. None of those used here needs the accounting database."""

import os
import re
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from treadle.errors import InputError, TreadleError

_TIMEOUT_SECONDS = 300
_MOST_NAMES_IN_A_QUERY = 500

# These would hide jobs from a query, multiply a job, keep sbatch from returning, or describe the
# rank that we run in to the job that we submit.
_NEVER_INHERITED = re.compile(
    r"(SQUEUE|SCANCEL|TORCHELASTIC)_.*|SBATCH_(WAIT|ARRAY_INX|CLUSTERS)"
    r"|(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|(CUDA|ROCR)_VISIBLE_DEVICES"
)
# On a login node such variables are the user's settings. Inside a job, most describe that job.
_OF_THIS_JOB = re.compile(r"(SRUN|SLURMD|PMIX?)_.*|SLURM_(?!CONF|JWT|MPI_TYPE|CPU_BIND$).*")

# The reasons that pass by themselves. See JOB REASON CODES in squeue(1).
_ORDINARY_WAIT = re.compile(
    r"None|WaitingForScheduling|SchedDefer|Priority|Resources|Licenses|Dependency|BeginTime"
    r"|Reservation|Prolog|Cleaning|FedJobLock|BurstBuffer(Resources|StageIn)|JobArrayTaskLimit"
    r"|(QOS|Assoc)(Grp|Max)Jobs(PerUser)?Limit|MaxJobsPerAccount"
)
_WAITING_STATES = ("PENDING", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT")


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
        """For a job that waits for more than its turn, what to tell the user."""
        if self.state not in _WAITING_STATES or _ORDINARY_WAIT.fullmatch(self.reason):
            return None
        return (
            f"job {self.id} cannot start as it is: Slurm says {self.reason}. Unless that will "
            "pass, cancel the job and change what it asks for, or ask the cluster's staff."
        )


def call(*command: str) -> str:
    """The output of one of Slurm's commands."""
    try:
        done = subprocess.run(
            command,
            env=_environment(),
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


def _environment() -> dict[str, str]:
    kept = {k: v for k, v in os.environ.items() if not _NEVER_INHERITED.fullmatch(k)}
    if "SLURM_JOB_ID" in kept:
        kept = {k: v for k, v in kept.items() if not _OF_THIS_JOB.fullmatch(k)}
        if "SLURM_CPU_BIND_TYPE" in os.environ:  # srun has put this node's masks in its place.
            kept.pop("SLURM_CPU_BIND", None)
    # Only sbatch reads SBATCH_CLUSTERS, and a job must be looked for where it was sent.
    variable = "SLURM_CLUSTERS" if os.environ.get("SLURM_CLUSTERS") else "SBATCH_CLUSTERS"
    if cluster := os.environ.get(variable):
        if "," in cluster or cluster == "all":
            raise InputError(f"{variable} is {cluster}. A job's id needs one cluster: name one.")
        kept["SLURM_CLUSTERS"] = cluster
    return kept


def queued_jobs(names: Iterable[str], user: int) -> dict[str, QueuedJob]:
    """A user's named jobs that have not ended, in one query. An array counts as one job."""
    wanted = set(names)
    if not wanted:
        return {}
    only = [f"--name={','.join(sorted(wanted))}"] if len(wanted) <= _MOST_NAMES_IN_A_QUERY else []
    columns = "--Format=ArrayJobID:|,State:|,RestartCnt:|,Name:|,Reason:"
    jobs = {}
    # squeue filters by name itself. Only for a single user does the controller send less than all.
    whose = f"--user={user}"
    for line in call("squeue", "--all", "--noheader", whose, columns, *only).splitlines():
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
