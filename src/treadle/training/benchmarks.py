"""Benchmarks during a run. Inline or separate, they score a saved checkpoint.

Whoever scores writes only `evals/step-N.json`. The training process, which alone may write
`metrics.jsonl`, then copies the scores onto that step's line.
"""

import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.console import note, warn
from treadle.errors import InputError
from treadle.files import write_json
from treadle.recipe.schema import Recipe
from treadle.reports.run import write_run_report
from treadle.reports.scores import SCORES_FORMAT, read_scores, read_task_scores, scored_steps
from treadle.run_folder import Result, RunFolder
from treadle.text.tokenizer import Tokenizer
from treadle.training.hooks import Hook, RunInfo, Sink, StepReport

Spawn = Callable[[list[str], str], None]
"""Starts `treadle ARGUMENTS` elsewhere, under a name."""
_GROUP_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_PORT")


def check_tasks(recipe: Recipe, tokenizer: Tokenizer | None = None) -> None:
    """Read and cache every task's examples, so that a typo does not surface hours into the run."""
    if recipe.eval.tasks:
        from treadle.evals.tasks import LossTask, open_tasks

        for task in open_tasks(recipe.eval.tasks).values():
            if isinstance(task, LossTask) and tokenizer is not None:
                task.open(recipe.data, tokenizer, recipe.model.vocab_size)
    elif recipe.eval.tasks_every is not None or recipe.eval.separate:
        raise InputError("eval.tasks_every and eval.separate need at least one of eval.tasks.")


@dataclass(frozen=True)
class BenchmarkSteps:
    every: int | None
    last: int

    def __contains__(self, step: object) -> bool:
        if self.every is None or not isinstance(step, int):
            return False
        return step == self.last or (0 < step < self.last and step % self.every == 0)


def benchmark_steps(recipe: Recipe, steps: int) -> BenchmarkSteps:
    every = recipe.eval.tasks_every or recipe.eval.every
    return BenchmarkSteps(every if recipe.eval.tasks else None, steps)


def score_step(
    folder: RunFolder, step: int, device: str = "auto", precision: str = "auto"
) -> dict[str, Any]:
    """Score one of a run's checkpoints on the run's tasks, and write `evals/step-N.json`."""
    from treadle.evals.evaluate import evaluate

    if (path := folder.scores(step)).exists():
        note(f"Step {step} is already scored. Delete {path} to score it again.")
        return read_task_scores(folder, step)
    recipe = Recipe.load(folder.recipe)
    if not recipe.eval.tasks:
        raise InputError(f"{folder.recipe} has no eval.tasks. Name tasks with --task instead.")
    if step not in (kept := folder.checkpoint_steps()):
        raise InputError(f"{folder.path} has no checkpoint of step {step}; it has {kept}.")
    scores = evaluate(
        folder.checkpoint(step),
        recipe.eval.tasks,
        device=recipe.train.device if device == "auto" else device,
        precision=recipe.train.precision if precision == "auto" else precision,
    )
    path.parent.mkdir(exist_ok=True)
    write_json(path, {"format_version": SCORES_FORMAT, "step": step, **scores})
    return scores


def join_scores(folder: RunFolder) -> list[dict[str, Any]]:
    """Copy scores onto their steps' lines of `metrics.jsonl`, and return those that were new.

    The caller holds the folder's lock.
    """
    records = {record["step"]: record for record in folder.read_metrics()}
    joined = []
    for step in scored_steps(folder):
        scores = read_scores(folder, step)
        if step in records and not scores.items() <= records[step].items():
            records[step] |= scores
            joined.append({"step": step, **scores})
    if joined:
        folder.write_metrics(records.values())
    return joined


def catch_up(folder: RunFolder) -> None:
    """Take in the scores that arrived after a run had finished. The caller holds its lock."""
    if joined := join_scores(folder):
        note(f"Added the scores of step {', '.join(str(record['step']) for record in joined)}.")
        if folder.report.exists():
            write_run_report([folder.path], folder.report)


class BenchmarkHook(Hook):
    """Goes before the hook that writes the metrics. Nothing that fails here ends the run."""

    def __init__(self, run: RunInfo, spawn: Spawn | None, sinks: Sequence[Sink] = ()) -> None:
        self._run = run
        self._spawn = spawn
        self._sinks = sinks
        self._steps = benchmark_steps(run.recipe, run.steps)
        self._waiting: list[int] = []
        self._unjoined: set[int] = set()
        self._process: _LocalProcess | None = None

    def on_start(self, run: RunInfo) -> None:
        if run.rank != 0:
            return
        for step in scored_steps(run.folder):
            if step > run.start_step:  # Of weights that the run went back behind.
                run.folder.scores(step).unlink()
            else:
                self._unjoined.add(step)
        for step in run.folder.checkpoint_steps():
            if step <= run.start_step:
                self.on_checkpoint(step, run.folder.checkpoint(step))

    def on_step(self, report: StepReport) -> None:
        if report.step in self._steps:
            report.metrics["lr"] = report.lr  # Makes the step have a line for its scores.
        if self._unjoined and report.step % self._run.recipe.logging.every == 0:
            self._advance()

    def on_checkpoint(self, step: int, path: Path) -> None:
        due = self._run.rank == 0 and step in self._steps and step not in self._unjoined
        if due and not self._run.folder.scores(step).exists():
            self._waiting.append(step)
            self._unjoined.add(step)
            self._advance()

    def on_end(self, result: Result) -> None:
        self._advance(ending=True)
        if self._unjoined:
            note(
                f"No scores yet for step {', '.join(map(str, sorted(self._unjoined)))}. "
                "Once they are in evals/, the same command adds them to the metrics and the report."
            )

    def _advance(self, *, ending: bool = False) -> None:
        """Start what waits, and take in the scores that have arrived."""
        folder = self._run.folder
        steps = self._waiting
        try:
            if self._process is not None and self._process.has_ended():
                self._process = None
            # Local processes take turns, so that slow ones cannot pile up and starve the run.
            if steps and (self._process is None or ending):
                self._waiting = []
                self._start(steps)
        except Exception as error:
            _warn_unscored(_arguments(folder, steps), str(error))
        arrived = {step for step in self._unjoined if folder.scores(step).exists()}
        self._unjoined -= arrived
        try:
            for record in join_scores(folder) if arrived else ():
                for sink in self._sinks:
                    sink.write(record)
        except (InputError, OSError) as error:
            warn(f"could not add scores to {folder.metrics}: {error}")

    def _start(self, steps: list[int]) -> None:
        run = self._run
        if not run.recipe.eval.separate:
            for step in steps:
                score_step(run.folder, step, run.device.partition(":")[0], run.precision)
        elif self._spawn is not None:
            self._spawn(_arguments(run.folder, steps), f"eval-step-{steps[0]}")
        else:
            self._process = _LocalProcess(_arguments(run.folder, steps))


class _LocalProcess:
    """An evaluation on this machine, which outlives the run and the signals sent to it."""

    def __init__(self, arguments: list[str]) -> None:
        self._arguments = arguments
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-m", "treadle", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=self._output,
            env={k: v for k, v in os.environ.items() if k not in _GROUP_VARIABLES},
            start_new_session=True,
        )

    def has_ended(self) -> bool:
        code = self._process.poll()
        if code is None:
            return False
        with self._output as output:
            output.seek(0)
            last_line = output.read().decode(errors="replace").strip().rpartition("\n")[2]
        if code:
            _warn_unscored(self._arguments, f"exit code {code}; {last_line}")
        return True


def _arguments(folder: RunFolder, steps: Sequence[int]) -> list[str]:
    return ["eval", str(folder.path.resolve()), *(f"--record={step}" for step in steps)]


def _warn_unscored(arguments: list[str], reason: str) -> None:
    warn(
        f"an evaluation failed ({reason}). Training goes on and keeps the checkpoint. "
        f"To try again: treadle {shlex.join(arguments)}"
    )
