"""Writing `metrics.jsonl`, and passing its lines on to the sinks."""

from collections.abc import Sequence
from typing import Any

from treadle.checkpoint.manifest import RunState
from treadle.console import warn
from treadle.data.order.stream import Stream
from treadle.files import to_json
from treadle.planning.cadence import Cadence
from treadle.planning.preflight import ResolvedRun
from treadle.training.hooks.base import Hook, RunInfo, Sink, StepReport
from treadle.training.hooks.utilisation import peak_flops
from treadle.training.worker import Worker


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

    def on_step(self, report: StepReport) -> None:
        scheduled = report.is_last or self._cadence.logs(report.step)
        for action in self._actions if scheduled else ():  # On all ranks, for their collectives.
            report.metrics |= action.metrics(report.step)
        if self._run.rank != 0 or not (scheduled or report.metrics):
            return
        record = {
            "step": report.step,
            "tokens": report.tokens,
            "loss": report.loss.item(),
            "lr": report.lr,
            "grad_norm": report.grad_norm.item(),
            **self._since_last_line(),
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

    def _since_last_line(self) -> dict[str, Any]:
        state, run = self._state, self._run
        tokens, seconds, skipped = self._logged
        self._logged = (state.tokens, state.train_seconds, state.skipped_steps)
        rate = (state.tokens - tokens) / (state.train_seconds - seconds)
        record: dict[str, Any] = {"tokens_per_second": rate}
        if self._peak_flops:
            flops = rate * run.shape.flops_per_token(self._stages.at(state.step).seq_len)
            record["mfu"] = flops / (self._peak_flops * run.world_size)
        if state.skipped_steps:
            record["skipped_steps"] = state.skipped_steps
        if state.skipped_steps > skipped:
            warn(f"skipped {state.skipped_steps - skipped} update(s) that were not finite")
        return record

    def _mixture(self, step: int) -> dict[str, float]:
        rows = self._stages.rows(step, self._state.row_offset).stop
        shares = self._stream.shares(rows, self._run.recipe.data.seq_len)
        record = {f"share/{name}": share for name, share in shares.items()}
        record |= {f"epochs/{name}": count for name, count in self._stream.epochs(rows).items()}
        if stage := self._stages.number(step):
            record["stage"] = stage
        return record
