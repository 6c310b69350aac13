"""Training trials in a campaign's folder: each exactly once, whatever is killed on the way."""

import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil

from treadle.campaign.grid.definition import Execution
from treadle.campaign.trials.attempts import (
    Attempt,
    History,
    observe,
    saved_step,
    unfinished_histories,
)
from treadle.campaign.trials.folder import Branch, CampaignFolder, read_record, write_record
from treadle.campaign.trials.local_workers import LocalWorkers, default_jobs
from treadle.campaign.trials.trial import (
    Checks,
    Trial,
    TrialResult,
    hub_commits,
    stored_gib,
    trial_job,
)
from treadle.console import note, warn
from treadle.errors import EXIT_STOPPED, InputError, TreadleError
from treadle.files import json_sha256
from treadle.launch.frozen_code import freeze_code
from treadle.launch.signals import handling, interrupt
from treadle.launch.slurm.client import SlurmError
from treadle.launch.slurm.options import SlurmOptions
from treadle.launch.slurm.submission import submit
from treadle.locks import folder_lock
from treadle.recipe.migration import stored_identity
from treadle.recipe.schema import Recipe
from treadle.sections.marks import EDITION

SLURM_JOBS = 16
_TICK_SECONDS = 0.25
_SLURM_CYCLE_SECONDS = (10.0, 60.0)  # Between these, a tenth of the time since the last news.


class CampaignStoppedError(TreadleError):
    """The driver has stopped early, and the same command continues."""

    exit_code = EXIT_STOPPED


def job_limit(execution: Execution, slurm: SlurmOptions | None) -> int:
    return execution.jobs or (SLURM_JOBS if slurm else default_jobs())


@contextmanager
def open_runner(
    out: Path, execution: Execution, slurm: SlurmOptions | None = None, checks: Checks | None = None
) -> Iterator["Runner"]:
    """Hold a campaign's folder. On leaving, local trials save and stop; Slurm jobs go on."""
    folder = CampaignFolder(out.absolute())
    if not folder.manifest.exists() and any(out.glob("[!.]*")):
        raise InputError(f"{out} holds other files and no campaign. Choose an empty folder.")
    with ExitStack() as stack:
        stack.enter_context(folder_lock(folder.path))
        if not folder.manifest.exists():
            write_record(folder.manifest, {"defaults": EDITION})
        runner = Runner(CampaignFolder.open(out), execution, slurm, checks or Checks(slurm))
        stack.enter_context(handling(interrupt))
        stack.callback(runner.close)
        yield runner
        folder.unfinished.unlink(missing_ok=True)


class Runner:
    """Starts a campaign's trials and watches them.

    All that it knows is on disk before it acts, so a new one carries on where this one died.
    """

    def __init__(
        self,
        folder: CampaignFolder,
        execution: Execution,
        slurm: SlurmOptions | None,
        checks: Checks,
    ) -> None:
        read_record(folder.manifest)
        self.folder, self.checks = folder, checks
        self.jobs = job_limit(execution, slurm)
        self._execution = execution
        self._slurm = slurm
        self._obstacles_told: set[str | None] = set()
        self._code = freeze_code(folder.path / "code")
        self._workers = LocalWorkers(folder, self._code, self.jobs)
        # In this order, so that a trial that ends meanwhile is in one of them at least.
        self._histories = unfinished_histories(folder)
        self.receipts = folder.read_receipts()
        self._notice_endings()
        folder.cancelled.unlink(missing_ok=True)
        for name, history in self._histories.items():
            if history.given_up:
                history.given_up, history.failures = False, 0
                history.save(folder, name)

    def run(self, trials: Sequence[Trial], *, pilot: bool = True) -> dict[str, TrialResult]:
        """Train those of `trials` that have not ended. A failure is a result, not an error."""
        for trial in trials:
            self._check_name(trial)
            if trial.name not in self.receipts:
                self.checks.facts(trial.recipe)
        for trial in trials:  # So that `status` counts those that wait.
            self.folder.job(trial.name).mkdir(parents=True, exist_ok=True)
        self.drive(lambda: (trial for trial in trials if self.can_start(trial.name)), pilot=pilot)
        return {trial.name: self.result(trial.name) for trial in trials}

    def drive(self, supply: Callable[[], Iterable[Trial]], *, pilot: bool) -> None:
        """Start what `supply` offers until it offers nothing and nothing is under way.

        It is asked again whenever a trial ends. With `pilot`, its first trial runs alone until
        the campaign has a result.
        """
        has_news, last_news = True, time.monotonic()
        while True:
            if has_news:
                last_news = time.monotonic()
                self._start_all(supply(), pilot=pilot and not self.receipts)
            if not self._open():
                return
            self._pause(time.monotonic() - last_news)
            try:
                has_news = self._notice_endings()
            except SlurmError as error:
                has_news = False
                warn(f"Slurm did not answer, and will be asked again: {error}")

    def can_start(self, name: str) -> bool:
        history = self._histories.get(name, History())
        return not (name in self.receipts or history.is_open or history.given_up)

    def has_given_up(self, name: str) -> bool:
        return name not in self.receipts and bool(self._histories.get(name, History()).given_up)

    def result(self, name: str) -> TrialResult:
        run, history = self.folder.run(name), self._histories.get(name, History())
        if receipt := self.receipts.get(name):
            return TrialResult(receipt.status, run, receipt, None)
        if not history.given_up:
            return TrialResult("waiting", run, None, None)
        return TrialResult("failed", run, None, self._explain(name))

    def parents_in_use(self) -> set[Branch]:
        """The checkpoints that requested trials continue, until those have their receipts."""
        paths = (self.folder.request(n) for n in self._histories if n not in self.receipts)
        parents = (read_record(path)["parent"] for path in paths if path.exists())
        return {Branch(**parent) for parent in parents if parent}

    def close(self) -> None:
        places = [attempt.place for attempt in self._open().values()]
        if "slurm" in places and not self.folder.cancelled.exists():
            note("The Slurm jobs go on. `treadle campaign cancel` stops them.")
        self._workers.close()

    def _open(self) -> dict[str, Attempt]:
        return {name: h.attempts[-1] for name, h in self._histories.items() if h.is_open}

    def _pause(self, quiet_seconds: float) -> None:
        shortest, longest = _SLURM_CYCLE_SECONDS
        asks_slurm = self._slurm or any(one.place == "slurm" for one in self._open().values())
        seconds = min(longest, max(shortest, quiet_seconds / 10)) if asks_slurm else 0
        deadline = time.monotonic() + seconds
        while True:
            self._workers.wait(_TICK_SECONDS)
            self._stop_if_cancelled()
            if time.monotonic() >= deadline:
                return

    def _stop_if_cancelled(self) -> None:
        if self.folder.cancelled.exists():
            raise CampaignStoppedError("The campaign was cancelled. The same command continues it.")

    def _notice_endings(self) -> bool:
        active = observe(self.folder, self._histories)
        for activity in active.values():
            if activity.obstacle and activity.reason not in self._obstacles_told:
                self._obstacles_told.add(activity.reason)
                warn(activity.obstacle)
        ended = self._open().keys() - active.keys()
        for name in sorted(ended):
            history = self._histories[name]
            attempt = history.close(self.folder, name)
            history.given_up = history.failures > self._execution.retries
            history.save(self.folder, name)
            if attempt.ending in ("finished", "diverged"):
                receipt = self.receipts[name] = self.folder.read_receipt(name)
                del self._histories[name]
                loss = f", val_loss {receipt.val_loss:.4f}" if receipt.val_loss is not None else ""
                note(f"{name}: {receipt.status}{loss}")
                continue
            if attempt.slot is not None:
                self._workers.retire(attempt.slot)
            verdict = "giving up" if history.given_up else "it will resume"
            note(f"{name}: {attempt.ending}, and {verdict}: {self._explain(name)}")
        return bool(ended)

    def _explain(self, name: str) -> str:
        history = self._histories[name]
        return f"{history.attempts[-1].reason} (log: {history.log(self.folder, name)})"

    def _start_all(self, trials: Iterable[Trial], *, pilot: bool) -> None:
        if pilot and any(history.given_up for history in self._histories.values()):
            return
        for place, trial in enumerate(trials):
            self._stop_if_cancelled()
            if pilot and self._open():
                if self._slurm or place >= self.jobs:
                    break
                self._workers.ready(place)  # It imports torch while it waits for the pilot.
            elif (
                len(self._open()) >= self.jobs
                or not self._has_room(trial)
                or not self._start(trial)
            ):
                break

    def _has_room(self, trial: Trial) -> bool:
        disk, others = self._execution.disk, len(self._open())
        each = disk.job_gib
        if each is None:
            checkpoint_gib, model_gib = stored_gib(self._pinned(trial))
            each = (trial.recipe.checkpoint.keep + 3) * checkpoint_gib + model_gib
        needed = disk.reserve_gib + each * (others + 1)
        free = shutil.disk_usage(self.folder.path).free / 2**30
        if free < needed and not others:
            raise CampaignStoppedError(
                f"{self.folder.path} has {free:.1f} GiB free, and the next run needs {each:.1f} "
                f"beside disk.reserve_gib ({disk.reserve_gib:g}). Free some space or lower that; "
                "the same command continues."
            )
        return free >= needed

    def _check_name(self, trial: Trial) -> None:
        if not re.fullmatch(r"[^/.\s][^/\n\r\\]{0,150}", trial.name):
            raise InputError(f"{trial.name!r} cannot name a trial: it must be a plain file name.")
        path = self.folder.request(trial.name)
        if path.exists() and read_record(path)["identity"] != json_sha256(
            stored_identity(trial.recipe)
        ):
            raise InputError(
                f"{self.folder.path} has a trial {trial.name} with another recipe. "
                "Undo the change, or choose another folder."
            )

    def _pinned(self, trial: Trial) -> Recipe:
        """The trial's recipe with the hub's commits pinned, since its job will be offline."""
        commits = self.checks.facts(trial.recipe).commits
        if commits and saved_step(self.folder, trial.name):
            commits = hub_commits(Recipe.load(self.folder.run(trial.name).recipe))
        return trial.recipe.with_overrides(commits)

    def _request(self, trial: Trial) -> None:
        # A receipt covers the scores, so no run may leave them to a job of their own.
        recipe = self._pinned(trial).with_overrides({"eval.separate": False})
        parent: dict[str, Any] | None = asdict(trial.parent) if trial.parent else None
        path = self.folder.request(trial.name)
        if path.exists() and saved_step(self.folder, trial.name):
            parent = read_record(path)["parent"]  # Its checkpoints descend from that one.
        request = {
            "identity": json_sha256(stored_identity(trial.recipe)),
            "recipe": recipe.to_dict(),
            "parent": parent,
            "benchmarks": self.checks.facts(trial.recipe).benchmarks,
        }
        write_record(path, request)

    def _start(self, trial: Trial) -> bool:
        """Start an attempt. False if Slurm takes no more jobs for now."""
        name = trial.name
        self.folder.unfinished.touch()
        self._request(trial)
        history = self._histories.setdefault(name, History())
        attempt = Attempt("slurm" if self._slurm else "local", saved_step(self.folder, name))
        if self._slurm is None:
            taken = {other.slot for other in self._open().values()}
            attempt.slot = min(set(range(self.jobs)) - taken)
            process = psutil.Process(self._workers.ready(attempt.slot).pid)
            attempt.id, attempt.process_start = str(process.pid), process.create_time()
        history.attempts.append(attempt)
        history.save(self.folder, name)
        if self._slurm:
            return self._submit(name, self._slurm)
        self._workers.assign(attempt.slot or 0, name)
        note(f"{name}: started")
        return True

    def _submit(self, name: str, options: SlurmOptions) -> bool:
        history = self._histories[name]
        try:
            requested = Recipe.from_dict(read_record(self.folder.request(name))["recipe"])
            job = trial_job(self.folder, Trial(name, requested), options, self._code)
            history.attempts[-1].id = submit(job, check_queue=False).job_id
            note(f"{name}: Slurm job {history.attempts[-1].id}")
        except SlurmError as error:  # The job may exist all the same. The queue will tell.
            warn(f"{name}: {error}")
        except InputError as error:
            history.attempts.pop()
            if not self._open():
                raise
            warn(f"{name} waits for another job to end: {error}")  # As at a user's job limit.
            return False
        finally:
            history.save(self.folder, name)
        return True
