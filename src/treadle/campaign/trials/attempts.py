"""The attempts at one trial: recorded before they start, and observed by whoever asks."""

import socket
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, Self

import psutil

from treadle.campaign.trials.folder import CampaignFolder, read_record, write_record
from treadle.launch.slurm.client import QueuedJob
from treadle.launch.slurm.submission import poll
from treadle.locks import is_locked

UNCONFIRMED_SECONDS = 20.0
"""How long an `sbatch` whose answer was never recorded may take to show in the queue."""
_CLOCK_SLACK_SECONDS = 2.0


class Activity(NamedTuple):
    state: Literal["queued", "running", "preempted"]
    reason: str | None = None
    """Why Slurm has it wait."""
    obstacle: str | None = None
    """A warning, if it would wait for ever."""


@dataclass
class Attempt:
    place: Literal["local", "slurm"]
    first_step: int
    """That of the trial's newest checkpoint when the attempt began."""
    started: float = field(default_factory=time.time)
    host: str = field(default_factory=socket.gethostname)
    id: str | None = None
    """The Slurm job's, once `sbatch` has answered, or the worker's process's."""
    process_start: float = 0.0
    """Tells the worker from a later process with the same id."""
    slot: int | None = None
    """The worker's place among those of its machine, which decides its GPU."""
    ending: str | None = None
    """A run's status, `cancelled`, or `lost` if it ended without a word."""
    reason: str | None = None

    def process(self) -> psutil.Process | None:
        """The local worker, if it lives on this machine."""
        if self.place != "local" or self.id is None or self.host != socket.gethostname():
            return None
        try:
            process = psutil.Process(int(self.id))
            is_same = abs(process.create_time() - self.process_start) < _CLOCK_SLACK_SECONDS
            return process if is_same and process.status() != psutil.STATUS_ZOMBIE else None
        except psutil.Error:
            return None


@dataclass
class History:
    attempts: list[Attempt] = field(default_factory=list)
    failures: int = 0
    """Since the last progress, or since the user asked again for a trial that was given up."""
    given_up: bool = False

    @property
    def is_open(self) -> bool:
        return bool(self.attempts) and self.attempts[-1].ending is None

    @classmethod
    def load(cls, folder: CampaignFolder, name: str) -> Self:
        if not folder.attempts(name).exists():
            return cls()
        stored = read_record(folder.attempts(name))
        return cls([Attempt(**one) for one in stored.pop("attempts")], **stored)

    def save(self, folder: CampaignFolder, name: str) -> None:
        write_record(folder.attempts(name), asdict(self))

    def log(self, folder: CampaignFolder, name: str) -> Path:
        """The log of the newest attempt."""
        if self.attempts[-1].place == "slurm":
            return folder.slurm_job(name) / f"{self.attempts[-1].id}.log"
        return folder.log(name, len(self.attempts))

    def close(self, folder: CampaignFolder, name: str) -> Attempt:
        """Note how the open attempt, which is no longer active, has ended."""
        folder.refresh(name)
        attempt, path = self.attempts[-1], folder.outcome(name, len(self.attempts))
        outcome = read_record(path) if path.exists() else {}
        attempt.ending = outcome.get("status", "lost")
        attempt.reason = outcome.get("reason", "it ended without a word, as when it is killed")
        if folder.receipt(name).exists():
            attempt.ending, attempt.reason = folder.read_receipt(name).status, None
        elif attempt.ending != "failed" and folder.cancelled.exists():
            attempt.ending, attempt.reason = "cancelled", "the campaign was cancelled"
        elif outcome or attempt.id is not None:  # Otherwise it was never submitted.
            progressed = saved_step(folder, name) > attempt.first_step
            self.failures = 0 if progressed and attempt.ending == "stopped" else self.failures + 1
        return attempt


def saved_step(folder: CampaignFolder, name: str) -> int:
    return max(folder.run(name).checkpoint_steps(), default=0)


def unfinished_histories(folder: CampaignFolder) -> dict[str, History]:
    names = sorted(set(folder.requested()) - set(folder.receipted()))
    return {name: History.load(folder, name) for name in names}


def observe(folder: CampaignFolder, histories: Mapping[str, History]) -> dict[str, Activity]:
    """The trials whose open attempt is still active. It asks Slurm at most once."""
    attempts = {
        name: history.attempts[-1] for name, history in histories.items() if history.is_open
    }
    on_slurm = {n: folder.slurm_job(n) for n, one in attempts.items() if one.place == "slurm"}
    queue = poll(on_slurm.values())
    active: dict[str, Activity] = {}
    for name, attempt in attempts.items():
        if name not in on_slurm:
            has_spoken = folder.outcome(name, len(histories[name].attempts)).exists()
            is_here = attempt.host == socket.gethostname()
            if not has_spoken and (attempt.process() if is_here else is_locked(folder.job(name))):
                active[name] = Activity("running")
        elif job := queue.get(on_slurm[name]):
            active[name] = _in_slurm(job)
        elif attempt.id is None and time.time() - attempt.started < UNCONFIRMED_SECONDS:
            active[name] = Activity("queued")
    return active


def _in_slurm(job: QueuedJob) -> Activity:
    if job.state in ("RUNNING", "COMPLETING"):
        return Activity("running")
    was_running = job.restarts or job.state in ("SUSPENDED", "STOPPED", "PREEMPTED")
    reason = None if job.reason == "None" else job.reason
    return Activity("preempted" if was_running else "queued", reason, job.obstacle)
