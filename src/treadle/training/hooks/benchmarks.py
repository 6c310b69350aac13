"""Having a run's checkpoints scored as they appear: here, in a local process, or in a job."""

import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from treadle.console import note, warn
from treadle.errors import InputError
from treadle.files import atomic_file
from treadle.planning.cadence import Cadence
from treadle.planning.task_scores import join_scores, score_step
from treadle.plugins.registry import plugin_files
from treadle.reports.scores import scored_steps
from treadle.run_folder import Result, RunFolder
from treadle.training.hooks.base import Hook, RunInfo, Sink, StepReport

Spawn = Callable[[list[str], str], None]
"""Starts `treadle ARGUMENTS` elsewhere, under a name."""
_GROUP_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_PORT")


class BenchmarkHook(Hook):
    """Goes before the hook that writes the metrics. Nothing that fails here ends the run."""

    def __init__(
        self, run: RunInfo, cadence: Cadence, spawn: Spawn | None, sinks: Sequence[Sink]
    ) -> None:
        self._run = run
        self._spawn = spawn
        self._sinks = sinks
        self._cadence = cadence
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
        if self._unjoined and report.step % self._run.recipe.logging.every == 0:
            self._advance()

    def on_checkpoint(self, step: int, path: Path) -> None:
        due = self._run.rank == 0 and self._cadence.scores(step) and step not in self._unjoined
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
        if not arrived:
            return
        try:
            for record in join_scores(folder):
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
            # `auto` would let a job whose GPU does not work crawl on the CPU.
            device = ["--device=cuda"] if run.device.startswith("cuda") else []
            self._spawn([*_arguments(run.folder, steps), *device], f"eval-step-{steps[0]}")
        else:
            flags = [*_spare_device(run), *_plugin_flags(run.folder)]
            self._process = _LocalProcess([*_arguments(run.folder, steps), *flags])


class _LocalProcess:
    """An evaluation on this machine, which outlives the run and the signals sent to it."""

    def __init__(self, arguments: list[str]) -> None:
        self._arguments = arguments
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "treadle", *arguments],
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


def _plugin_flags(folder: RunFolder) -> list[str]:
    """For copies of the plug-ins as they were loaded, since their files may have been edited."""
    flags = []
    for plugin in plugin_files():
        copy = folder.scores(0).with_name("plug-ins").resolve() / plugin.name
        copy.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(copy) as scratch:
            scratch.write_bytes(plugin.source)
        flags.append(f"--plugin={copy}")
    return flags


def _spare_device(run: RunInfo) -> list[str]:
    """Beside a run on GPUs: one that it was given and leaves idle, or else the CPU.

    On one of the run's own, the evaluation could take the memory that the next step needs.
    """
    kind, _, index = run.device.partition(":")
    if kind != "cuda":
        return []
    given = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", run.world_size))
    spare = [number for number in range(ranks, len(given)) if number != int(index)]
    if not spare:
        note("The run leaves no GPU of CUDA_VISIBLE_DEVICES idle, so the CPU scores it, slowly.")
    return [f"--device=cuda:{spare[0]}" if spare else "--device=cpu"]


def _warn_unscored(arguments: list[str], reason: str) -> None:
    warn(
        f"an evaluation failed ({reason}). Training goes on and keeps the checkpoint. "
        f"To try again: treadle {shlex.join(arguments)}"
    )
