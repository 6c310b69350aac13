"""Held-out loss during a run. It depends on neither the ranks nor the batch size."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import groupby
from statistics import fmean

import numpy as np
import torch

from treadle.checkpoint.manifest import RunState
from treadle.data.corpus import validation_rows
from treadle.data.rows import Source
from treadle.model.decoder import Decoder
from treadle.parallel.sharding import release_gathered
from treadle.planning.cadence import Cadence
from treadle.planning.preflight import ResolvedRun
from treadle.training.choices import HardwarePlan
from treadle.training.feed import MicroBatch, Packing
from treadle.training.hooks.base import Hook, StepReport
from treadle.training.objectives.means import Means
from treadle.training.worker import Worker
from treadle.transforms.average import averaged

_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class HeldOutLoss:
    loss: float
    bits_per_byte: float | None
    """None where the loss is no cross-entropy."""
    by_source: dict[str, float]
    of_model: dict[str, float]
    """What was learned about the model on the way."""

    @property
    def of_objective(self) -> dict[str, float]:
        """The finite values of what the objective recorded."""
        recorded = ((key, v) for key, v in self.of_model.items() if key.startswith("val_"))
        return {key: value for key, value in recorded if math.isfinite(value)}

    def metrics(self) -> dict[str, float]:
        named = self.by_source if len(self.by_source) > 1 else {}
        return {
            "val_loss": self.loss,
            **({} if self.bits_per_byte is None else {"val_bits_per_byte": self.bits_per_byte}),
            **{f"val_loss/{name}": loss for name, loss in named.items()},
            **self.of_model,
        }


def _mean_of(sets: list[HeldOutLoss]) -> HeldOutLoss:
    """Each set counts alike, whatever its size."""
    bits = [one.bits_per_byte for one in sets if one.bits_per_byte is not None]
    keys = dict.fromkeys(key for one in sets for key in one.of_model)
    return HeldOutLoss(
        fmean(one.loss for one in sets),
        fmean(bits) if bits else None,
        {name: loss for one in sets for name, loss in one.by_source.items()},
        {key: fmean(one.of_model[key] for one in sets if key in one.of_model) for key in keys},
    )


_Judged = tuple[Decoder, dict[str, float]]
"""A model to validate, and the metrics of its making."""


class Validator(Hook):
    def __init__(
        self,
        worker: Worker,
        prepared: ResolvedRun,
        choices: HardwarePlan,
        packing: Callable[[], Packing],
        cadence: Cadence,
        state: RunState,
    ) -> None:
        self._worker, self._prepared, self._choices = worker, prepared, choices
        self._training_packing = packing
        self._cadence, self._state = cadence, state
        self._newest: dict[int, HeldOutLoss] = {}
        self._token_bytes = np.zeros(prepared.shape.vocab_size, np.int64)
        self._token_bytes[: prepared.tokenizer.vocab_size] = prepared.tokenizer.token_bytes()

    def on_step(self, report: StepReport) -> None:
        if self._cadence.validates(report.step):
            self._newest = {report.step: self.sample()}
            report.metrics |= self._newest[report.step].metrics()
            if self._prepared.timeline.at(report.step).share_of_average < 1:
                rows = self._prepared.recipe.eval.max_rows
                report.metrics["unaveraged_val_loss"] = self._validate(rows).loss
            if self._state.val_set > 1:
                report.metrics["val_set"] = self._state.val_set

    def in_full(self, step: int) -> HeldOutLoss:
        """The loss of the worker's weights, which are those of `step`, on all the rows."""
        sources = self._prepared.corpus.validation
        sample_is_all = sum(map(len, sources.values())) <= self._prepared.recipe.eval.max_rows
        if sample_is_all and step in self._newest:
            return self._newest[step]
        with self._as_final_model():
            return self._validate(None)

    def sample(self) -> HeldOutLoss:
        with self._as_final_model():
            return self._validate(self._prepared.recipe.eval.max_rows)

    def measure(self, sources: Mapping[str, Source]) -> HeldOutLoss:
        with self._as_final_model(), self._model() as judged:
            return self._measure(judged, sources, None)

    def _as_final_model(self) -> AbstractContextManager[None]:
        self._worker.finish_transfers()
        return averaged(self._worker.parts)

    def _validate(self, max_rows: int | None) -> HeldOutLoss:
        sources = self._prepared.corpus.validation
        with self._model() as judged:  # Once for all sets, since a mean crosses the links.
            if self._prepared.recipe.data.validation_sets:
                return _mean_of([self._measure(judged, {n: sources[n]}, max_rows) for n in sources])
            return self._measure(judged, sources, max_rows)

    def _measure(
        self, judged: _Judged, sources: Mapping[str, Source], max_rows: int | None
    ) -> HeldOutLoss:
        model, of_model = judged[0], dict(judged[1])
        totals, means = {}, Means()
        with torch.no_grad():
            for name, rows in groupby(
                sorted(validation_rows(sources, max_rows)), lambda row: row[0]
            ):
                totals[name] = self._sum(model, sources[name], [i for _, i in rows], means)
            release_gathered(model)
        by_reader = self._worker.world.gather(totals)[:: self._choices.layout.per_reader]
        totals = {name: np.sum([each[name] for each in by_reader], axis=0) for name in totals}
        nats, tokens, size = np.sum(list(totals.values()), axis=0).tolist()
        by_source = {name: float(total[0] / max(1, total[1])) for name, total in totals.items()}
        bits_per_byte = None
        if self._worker.objective.validates_cross_entropy:
            bits_per_byte = nats / math.log(2) / max(1, size)
        of_model |= {f"val_{k}": v for k, v in means.over_ranks(self._worker.world).items()}
        return HeldOutLoss(nats / max(1, tokens), bits_per_byte, by_source, of_model)

    @contextmanager
    def _model(self) -> Iterator[_Judged]:
        """Independent workers are judged by their mean. Packed ones need a model for it."""
        exchange, device = self._worker.exchange, self._worker.world.device
        if exchange is None:
            yield self._worker.model, {}
        elif exchange.workers.are_sharded:
            with exchange.as_mean() as distance:
                yield self._worker.model, {"worker_distance": distance}
        else:
            with torch.device("meta"):
                mean = Decoder(self._prepared.shape, self._choices.dtype)
            self._choices.kernels.install(mean, device.type)
            mean.to_empty(device=device)
            distance = exchange.average_into([weights.data for weights in mean.parameters()])
            yield mean, {"worker_distance": distance}

    def _packing(self) -> Packing:
        """For one model, and so with the sequences of all packed workers."""
        packing = self._training_packing()
        sequences = packing.sequences * len(self._worker.readers.mine)
        return replace(packing, sequences=sequences, fixed_size=bool(packing.lengths))

    def _is_eager(self, inputs: MicroBatch, packing: Packing) -> bool:
        """Whether a pass is not worth a graph: one on a CPU, or the odd one that ends a source."""
        if self._worker.world.device.type != "cuda":
            return True
        is_full = inputs.tokens.shape == (packing.sequences, packing.seq_len)
        is_usual = is_full and (inputs.documents is not None) == self._prepared.is_masked
        return self._choices.compile and not (packing.fixed_size or is_usual)

    def _sum(self, model: Decoder, source: Source, indices: list[int], means: Means) -> np.ndarray:
        """This rank's summed loss, its count, and the bytes of the target tokens."""
        world, layout = self._worker.world, self._choices.layout
        total, packing = np.zeros(3), self._packing()
        for start in range(0, len(indices), _ROWS_AT_ONCE * layout.readers):
            shared = indices[start : start + _ROWS_AT_ONCE * layout.readers]
            mine = shared[world.rank // layout.per_reader :: layout.readers]
            rows = [source.row(i) for i in mine]
            if own := self._worker.objective.held_out_sum(rows, means):
                total[:2] += own
                continue
            passes = packing.passes([rows])
            most = max(count for (count,) in world.gather_counts([len(passes)]))
            losses = []
            for inputs in passes + [packing.idle_pass()] * (most - len(passes)):
                with model.ops.uncompiled() if self._is_eager(inputs, packing) else nullcontext():
                    loss, count = self._worker.objective.held_out_pass(model, inputs, means)
                total[1:] += count, self._token_bytes[inputs.targets.ids.numpy()].sum()
                losses.append(loss)
                world.ticks += 1
            total[0] += torch.cat(losses).cpu().double().sum().item()
        return total
