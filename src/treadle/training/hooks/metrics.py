"""Writing `metrics.jsonl`, and passing its lines on to the sinks."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from treadle.checkpoint.manifest import RunState
from treadle.console import warn
from treadle.data.order.stream import Stream
from treadle.files import to_json
from treadle.planning.cadence import Cadence
from treadle.planning.preflight import ResolvedRun
from treadle.training.hooks.base import Hook, RunInfo, Sink, StepReport
from treadle.training.hooks.utilisation import peak_flops
from treadle.training.worker import Worker


class _Step(NamedTuple):
    report: StepReport
    is_scheduled: bool
    train_seconds: float


class MetricsLog(Hook):
    """Goes after the hooks that add metrics, and before the one that saves."""

    def __init__(
        self,
        run: RunInfo,
        prepared: ResolvedRun,
        cadence: Cadence,
        state: RunState,
        stream: Stream,
        worker: Worker,
        sinks: Sequence[Sink],
    ) -> None:
        self._run, self._state, self._stream, self._sinks = run, state, stream, sinks
        self._cadence, self._stages = cadence, prepared.timeline.stages
        self._actions = worker.actions
        self._peak_flops = peak_flops(run)
        self._logged = (state.tokens, state.train_seconds, state.skipped_steps)
        self._waiting: deque[_Step] = deque()

    def on_step(self, report: StepReport) -> None:
        scheduled = report.is_last or self._cadence.logs(report.step)
        for action in self._actions if scheduled else ():
            action.keep_metrics(report.step)
        self._waiting.append(_Step(report, scheduled, self._state.train_seconds))
        if report.is_last or self._cadence.meets(report.step):
            self.write_lines()

    def write_lines(self) -> None:
        """Those since the workers last met. All ranks call it, for the actions' collectives."""
        while self._waiting:
            report, scheduled, seconds = self._waiting.popleft()
            for action in self._actions if scheduled else ():
                report.metrics |= action.metrics(report.step)
            if self._run.rank == 0 and (scheduled or report.metrics):
                self._write(report, seconds)

    def _write(self, report: StepReport, seconds: float) -> None:
        record = {
            "step": report.step,
            "tokens": report.tokens,
            "loss": report.loss.item(),
            "lr": report.lr,
            "grad_norm": report.grad_norm.item(),
            **self._since_last_line(report, seconds),
            **self._mixture(report.step),
            **report.metrics,
        }
        with self._run.folder.metrics.open("a", encoding="utf-8") as file:
            file.write(to_json(record) + "\n")
        for sink in self._sinks:
            sink.write(record)

    def add_to_last_line(self, metrics: dict[str, float]) -> None:
        records = self._run.folder.read_metrics()
        if records and records[-1]["step"] == self._state.step:
            records[-1] |= metrics
            self._run.folder.write_metrics(records)
            for sink in self._sinks:
                sink.write({"step": self._state.step, **metrics})

    def _since_last_line(self, report: StepReport, seconds: float) -> dict[str, Any]:
        run, skipped = self._run, self._state.skipped_steps
        tokens_before, seconds_before, skipped_before = self._logged
        if skipped > skipped_before:  # Some may be of later steps.
            later = sum(not each.report.grad_norm.isfinite() for each in self._waiting)
            skipped = max(skipped_before, skipped - later)
        self._logged = (report.tokens, seconds, skipped)
        rate = (report.tokens - tokens_before) / (seconds - seconds_before)
        record: dict[str, Any] = {"tokens_per_second": rate}
        if self._peak_flops:
            flops = rate * run.shape.flops_per_token(self._stages.at(report.step).seq_len)
            record["mfu"] = flops / (self._peak_flops * run.world_size)
        if skipped:
            record["skipped_steps"] = skipped
        if skipped > skipped_before:
            warn(f"skipped {skipped - skipped_before} update(s) that were not finite")
        return record

    def _mixture(self, step: int) -> dict[str, float]:
        rows = self._stages.rows(step, self._state.row_offset).stop
        shares = self._stream.shares(rows, self._run.recipe.data.seq_len)
        record = {f"share/{name}": share for name, share in shares.items()}
        record |= {f"epochs/{name}": count for name, count in self._stream.epochs(rows).items()}
        if stage := self._stages.number(step):
            record["stage"] = stage
        return record
