"""Progress on standard error: a bar in a terminal, and plain lines anywhere else."""

import math
import sys
import time
from collections.abc import Callable
from typing import Any

from rich import progress
from rich.console import Console

from treadle.console import note, short_count
from treadle.data.order.stages import Stages
from treadle.recipe.objective import headline
from treadle.reports.scores import SCORE_PREFIX, is_score
from treadle.reports.tables import duration
from treadle.training.hooks.base import RunInfo

LINE_SECONDS = 5.0
SOURCES_SECONDS = 600.0
SOURCES_PER_RUN = 4


class ProgressSink:
    def __init__(self, run: RunInfo, clock: Callable[[], float] = time.monotonic) -> None:
        self._run = run
        self._clock = clock
        self._stages = Stages(run.recipe, run.steps)
        self._first: tuple[int, float] | None = None
        self._line_time = -math.inf
        self._sources_step, self._sources_time = run.start_step, clock()
        self._unshown: str | None = None
        self._bar = _start_bar(run)

    def write(self, record: dict[str, Any]) -> None:
        step, now = record["step"], self._clock()
        if "loss" in record:
            self._show_status(record, now)
        for line in (_validation(record), _scores(record), self._sources(record, now)):
            if line:
                note(f"step {step}: {line}")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
        elif self._unshown:
            note(self._unshown)

    def _show_status(self, record: dict[str, Any], now: float) -> None:
        parts = [f"loss {_number(record['loss'])}"]
        if "reward" in record:
            parts.append(f"reward {_number(record['reward'])}")
        if record.get("tokens_per_second"):
            parts.append(f"{short_count(record['tokens_per_second'])} tokens/s")
        if record.get("mfu"):
            parts.append(f"MFU {record['mfu']:.1%}")
        if left := self._seconds_left(record, now):
            parts.append(f"{duration(left)} left")
        status = "  ".join(parts)
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=record["step"], description=status)
            return
        self._unshown = f"step {record['step']}/{self._run.steps}  {status}"
        if now - self._line_time >= LINE_SECONDS or record["step"] == self._run.steps:
            note(self._unshown)
            self._unshown, self._line_time = None, now

    def _seconds_left(self, record: dict[str, Any], now: float) -> float | None:
        """From the pace since the first record, which leaves out start-up and compilation."""
        step: int = record["step"]
        self._first = self._first or (step, now)
        first_step, first_time = self._first
        if step > first_step:
            before, done, in_all = (
                self._stages.flops(until, self._run.shape.flops_per_token)
                for until in (first_step, step, self._run.steps)
            )
            return (in_all - done) * (now - first_time) / (done - before)
        return None

    def _sources(self, record: dict[str, Any], now: float) -> str:
        step, shares = record["step"], _under(record, "share/")
        due = (
            step == self._run.steps
            or step - self._sources_step >= self._run.steps / SOURCES_PER_RUN
            or now - self._sources_time >= SOURCES_SECONDS
        )
        if not shares or not due:
            return ""
        self._sources_step, self._sources_time = step, now
        return "delivered " + ", ".join(
            f"{name} {100 * share:.4g}% ({record.get(f'epochs/{name}', 0):.3g} epochs)"
            for name, share in shares.items()
        )


def _start_bar(run: RunInfo) -> progress.Progress | None:
    console = Console(file=sys.stderr)
    if not sys.stderr.isatty() or console.is_dumb_terminal:
        return None
    bar = progress.Progress(
        progress.SpinnerColumn(),
        progress.BarColumn(bar_width=None),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}", markup=False),
        console=console,
        redirect_stdout=False,
        refresh_per_second=4,
    )
    bar.add_task("starting", total=run.steps, completed=run.start_step)
    bar.start()
    return bar


def _validation(record: dict[str, Any]) -> str:
    if "val_loss" not in record:
        return ""
    line = f"validation loss {_number(record['val_loss'])}"
    if len(by_source := _under(record, "val_loss/")) > 1:
        line += f" ({', '.join(f'{name} {_number(loss)}' for name, loss in by_source.items())})"
    if record.get("val_bits_per_byte") is not None:
        line += f", {record['val_bits_per_byte']:.3f} bits per byte"
    return line + headline(record)


def _scores(record: dict[str, Any]) -> str:
    by_task: dict[str, list[str]] = {}
    for name, value in _under(record, SCORE_PREFIX).items():
        task, _, metric = name.rpartition("/")
        if is_score(name):
            by_task.setdefault(task, []).append(f"{metric} {_number(value)}")
    return "; ".join(f"{task}: {', '.join(scores)}" for task, scores in by_task.items())


def _under(record: dict[str, Any], prefix: str) -> dict[str, Any]:
    return {k.removeprefix(prefix): v for k, v in record.items() if k.startswith(prefix)}


def _number(value: float | None) -> str:
    return "nan" if value is None else f"{value:.4f}"
