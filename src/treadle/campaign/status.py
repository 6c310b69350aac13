"""`campaign status` and `campaign cancel`: looking at a campaign from outside, and stopping it."""

import socket
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from treadle.campaign.grid.space import Point, Space
from treadle.campaign.grid.stored_grid import StoredGrid
from treadle.campaign.report.summary import Summary, summarise
from treadle.campaign.trials.attempts import (
    Activity,
    History,
    observe,
    saved_step,
    unfinished_histories,
)
from treadle.campaign.trials.folder import CampaignFolder
from treadle.console import warn
from treadle.launch.slurm import submission
from treadle.locks import is_locked

STATES = ("waiting", "queued", "running", "preempted", "diverged", "failed", "finished")
_DRIVER_EXIT_SECONDS = 60.0


@dataclass(frozen=True)
class TrialStatus:
    state: str
    """One of STATES. A run is `waiting` until it is handed to a worker or to Slurm."""
    saved_step: int | None = None
    job: str | None = None
    """The id of its newest Slurm job, or local process."""
    reason: str | None = None
    """Why it waits in the queue, or why its newest attempt ended."""
    log: Path | None = None
    """Of that attempt, if it has ended."""


@dataclass(frozen=True)
class Status:
    runs: dict[str, TrialStatus]
    """Those that have been asked for so far."""
    tokens: int
    """Trained by those that have ended."""
    has_driver: bool
    is_done: bool
    summary: Summary | None
    """None for a plain list of trials."""
    space: Space | None
    best_run: Path | None
    """The first seed's run of the longest horizon's winner, or of the best of its winners."""
    best_runs: dict[str, Path]
    """The same for each size, if there are several."""

    @property
    def counts(self) -> dict[str, int]:
        counts = Counter(run.state for run in self.runs.values())
        return {state: counts[state] for state in STATES}

    def to_dict(self) -> dict[str, Any]:
        return (self.summary.to_dict() if self.summary else {"winners": []}) | {
            "runs": len(self.runs),
            "tokens": self.tokens,
            "best_run": self.best_run,
            "best_runs": self.best_runs,
            "done": self.is_done,
            "driver": self.has_driver,
            "states": self.counts,
            "by_run": {name: vars(run) for name, run in self.runs.items()},
        }


def campaign_status(folder: CampaignFolder) -> Status:
    """The state of each run. It writes nothing, and needs no driver."""
    histories = unfinished_histories(folder)
    active = observe(folder, histories)
    receipts = folder.read_receipts()
    runs = {name: _state(folder, name, one, active) for name, one in histories.items()}
    runs |= {name: TrialStatus(receipt.status) for name, receipt in receipts.items()}
    summary, best_run, best_runs = None, None, {}
    if grid := StoredGrid.load(folder):
        progress = grid.progress(folder, receipts)
        summary = summarise(progress, grid.policy)
        cost = grid.space.metric.cost
        for winner in sorted(summary.winners, key=lambda one: (one.horizon, -cost(one.score))):
            setting, horizon = winner.place_in(grid.space)
            best_run = folder.run(grid.name(Point(setting, grid.space.seeds[0], horizon))).path
            best_runs[winner.size] = best_run
        wanted = map(grid.name, grid.policy.decide(grid.space, progress.losses).wanted)
        # What the grid or its policy no longer wants counts only while it uses the machine.
        kept = [*active, *(receipt.name for _, receipt in grid.ended(receipts))]
        runs = {name: runs.get(name, TrialStatus("waiting")) for name in (*wanted, *kept)}
        is_done = runs.keys() <= receipts.keys()
    else:  # Only its driver knows whether a search has further rounds.
        is_done = bool(receipts) and not folder.unfinished.exists()
    tokens = sum(receipts[name].tokens_trained for name in runs if name in receipts)
    space = grid.space if grid else None
    by_size = {
        size: best_runs[size] for size in (space.sizes if space else ()) if size in best_runs
    }
    return Status(runs, tokens, is_locked(folder.path), is_done, summary, space, best_run, by_size)


def _state(
    folder: CampaignFolder, name: str, history: History, active: Mapping[str, Activity]
) -> TrialStatus:
    if not history.attempts:
        return TrialStatus("waiting")
    step, attempt = saved_step(folder, name), history.attempts[-1]
    if name in active:
        return TrialStatus(active[name].state, step, attempt.id, active[name].reason)
    if history.is_open:
        history.close(folder, name)
    state = "failed" if history.given_up or attempt.ending == "failed" else "preempted"
    return TrialStatus(state, step, attempt.id, attempt.reason, history.log(folder, name))


def cancel_campaign(folder: CampaignFolder) -> list[str]:
    """Stop the driver and this campaign's jobs, which save first. Returns the runs' names."""
    folder.cancelled.touch()
    stopped = _stop_jobs(folder, skip=set())
    deadline = time.monotonic() + _DRIVER_EXIT_SECONDS
    while is_locked(folder.path) and time.monotonic() < deadline:
        folder.cancelled.touch()  # A driver that was just starting has removed it.
        time.sleep(0.1)
    return sorted(stopped | _stop_jobs(folder, skip=stopped))  # Those that it started meanwhile.


def _stop_jobs(folder: CampaignFolder, skip: set[str]) -> set[str]:
    histories = {n: history for n, history in unfinished_histories(folder).items() if n not in skip}
    attempts = {name: histories[name].attempts[-1] for name in observe(folder, histories)}
    submission.cancel(folder.slurm_job(n) for n, a in attempts.items() if a.place == "slurm")
    for name, attempt in attempts.items():
        if process := attempt.process():
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        elif attempt.place == "local" and attempt.host != socket.gethostname():
            warn(f"{name} trains on {attempt.host}. If no driver runs there, cancel it from there.")
    return set(attempts)
