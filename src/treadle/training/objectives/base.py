"""The seam that says what is minimised."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from treadle.data.rows import Row
from treadle.errors import InputError
from treadle.model.decoder import Auxiliary, Decoder
from treadle.model.steps import StepAction
from treadle.parallel.world import World
from treadle.recipe.schema import Recipe
from treadle.training.feed import DataParallelRanks, MicroBatch, StepBatch, StepRows
from treadle.training.objectives.means import Means
from treadle.training.objectives.output import Output
from treadle.training.sampling import Sampler
from treadle.transforms.lora import without_adapters


@dataclass(frozen=True)
class Context:
    recipe: Recipe
    """With every default resolved."""
    model: Decoder
    world: World
    readers: DataParallelRanks
    second_model: Decoder | None = None
    """A frozen teacher or reference, spread over the ranks as `model` is."""


class Objective(StepAction):
    """The cross-entropy of the next token. Other objectives override what they need of it.

    A step minimises the sum of `loss` over all its micro-batches and ranks, divided by the sum of
    `count`. So a loss that is a sum over tokens, rows or groups does not depend on either.
    """

    plugin_kind: ClassVar[str] = "objective"
    sampler: Sampler
    """Has the model write answers. It is there from `on_loaded` on."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.settings = context.recipe.objective
        self._means = Means()
        self._kept: dict[int, Means] = {}

    def loss(self, output: Output) -> Tensor:
        """One micro-batch's sum, as `output.sum` gives it. A micro-batch may have no targets."""
        return output.cross_entropy()

    def count(self, batch: MicroBatch) -> Sequence[int]:
        """What one micro-batch adds to the normaliser, for each packed worker."""
        return batch.targets.counts

    def prepare(self, model: Decoder, batch: MicroBatch) -> MicroBatch:
        """Add constants to `batch.given`, such as another model's scores. Gradients are off."""
        return batch

    def held_out(self, output: Output) -> tuple[Tensor, int]:
        """A sum and a count for `val_loss`. It ignores added terms, so that runs compare."""
        return output.cross_entropy(), len(output.batch.targets.ids)

    def held_out_sum(self, rows: Sequence[Row], means: Means) -> tuple[float, int] | None:
        """The same for a rank's rows, where no forward pass over them gives it."""
        return None

    @property
    def validates_cross_entropy(self) -> bool:
        return type(self).held_out is Objective.held_out

    @contextmanager
    def reference(self, model: Decoder) -> Iterator[Decoder]:
        """The reference model. With LoRA it needs no weights of its own."""
        if self.context.second_model is not None:
            yield self.context.second_model
        else:
            with without_adapters(model), _evaluating(model):
                yield model

    def plan_step(self, read: StepRows) -> StepBatch:
        """Agree with the other ranks on the step's normaliser, and on its number of passes.

        An objective that makes its own rows hands them on: `super().plan_step(read.with_rows(…))`.
        If memory runs out, the same step is planned again with a smaller packing.
        """
        world, readers = self.context.world, self.context.readers
        passes, workers = read.passes, len(readers.mine)
        counts = [sum(self.count(each)[slot] for each in passes) for slot in range(workers)]
        by_rank = world.of_worker.gather_counts([len(passes), read.tokens, *counts])
        # The ranks of one tensor-parallel group read the same rows.
        by_reader = np.array(by_rank)[:: world.size * workers // readers.count]
        _, tokens, *totals = by_reader.sum(axis=0).tolist()
        scales = tuple(len(by_reader) / max(1, total) for total in totals)  # FSDP2 averages.
        missing = int(by_reader[:, 0].max()) - len(passes)
        idle = [read.packing.idle_pass(workers) for _ in range(missing)]
        work = StepBatch(passes + idle, scales, tokens * (world.size // len(by_rank)))
        self._means = work.means
        if read.filtered:
            work.means.add("filtered_rows", torch.tensor(read.filtered))
        return work

    def by_place(self, read: StepRows) -> dict[int, Row]:
        """This rank's rows, by their places in the whole batch."""
        readers, (rows,) = self.context.readers, read.rows
        return {readers.mine[0] + number * readers.count: row for number, row in enumerate(rows)}

    def keep_metrics(self, step: int) -> None:
        self._kept[step] = self._means

    def metrics(self, step: int) -> dict[str, float]:
        return self._kept.pop(step, self._means).over_ranks(self.context.world)

    def training_pass(self, batch: MicroBatch, work: StepBatch) -> Tensor:
        """`loss` of one of the step's micro-batches."""
        is_whole_loss = type(self).loss is Objective.loss
        targets = replace(batch.targets, scales=work.scales, is_whole_loss=is_whole_loss)
        model = self.context.model
        batch = self._prepared(model, replace(batch, targets=targets))
        sums = forward(model, batch, self.loss, work.means)
        if sums.numel() != len(work.scales):
            raise InputError(f"The loss has {sums.numel()} values. Return `output.sum` of them.")
        return sums.reshape(len(work.scales))

    def held_out_pass(self, model: Decoder, batch: MicroBatch, means: Means) -> tuple[Tensor, int]:
        counts = []

        def measure(output: Output) -> Tensor:
            total, count = self.held_out(output)
            counts.append(count)
            return total.reshape(1)

        with _evaluating(model):
            return forward(model, self._prepared(model, batch), measure, means), counts[0]

    @torch.no_grad()
    def _prepared(self, model: Decoder, batch: MicroBatch) -> MicroBatch:
        return self.prepare(model, batch.to(self.context.world.device))


@contextmanager
def _evaluating(model: Decoder) -> Iterator[None]:
    """Switches off what a plug-in's block does only in training, such as dropout."""
    was_training = model.training
    model.eval()
    try:
        yield
    finally:
        model.train(was_training)


def forward(
    model: Decoder, batch: MicroBatch, read: Callable[[Output], Tensor], means: Means | None = None
) -> Tensor:
    """What `read` makes of the model's output, while a sharded model's head is gathered."""

    def finish(states: Tensor, head: Tensor, of_blocks: list[Auxiliary]) -> Tensor:
        return read(Output(model, batch, means or Means(), states, head, of_blocks))

    result: Tensor = model(batch.tokens, batch.documents, finish)
    return result
