"""Distillation: learning a teacher's whole distribution at each target."""

import random
from dataclasses import replace
from itertools import compress

from torch import Tensor

from treadle.model.decoder import Decoder
from treadle.model.divergence import Divergence, Measures, Predictor
from treadle.planning.sampling import prompt_of
from treadle.training.feed import MicroBatch, StepBatch, StepRows
from treadle.training.objectives.base import Objective, forward
from treadle.training.objectives.output import Output


class Distillation(Objective):
    def plan_step(self, read: StepRows) -> StepBatch:
        if not (share := self.settings.own_answers):
            return super().plan_step(read)
        rows, seed = self.by_place(read), self.context.recipe.seed
        filtered = set(compress(rows, read.filtered))  # An answer would give them a loss again.
        prompts = {
            place: prompt_of(row)
            for place, row in rows.items()
            if place not in filtered
            and random.Random(f"{seed} {read.step} {place}").random() < share
        }
        answers = self.sampler.of_step(read.step, prompts, count=1)
        rows |= {place: answers[place][0].after(ids) for place, ids in prompts.items()}
        return super().plan_step(read.with_rows([list(rows.values())]))

    def prepare(self, model: Decoder, batch: MicroBatch) -> MicroBatch:
        given = dict(batch.given)

        def keep(output: Output) -> Tensor:
            # A sharded teacher has no backward pass, and so its head stays gathered.
            given.update(teacher_states=output.hidden, teacher_head=output.head)
            return output.states

        forward(self._teacher, batch, keep)
        return replace(batch, given=given)

    def loss(self, output: Output) -> Tensor:
        total, measures = self._compare(output)
        output.record("divergence", measures.divergence)
        output.record("cross_entropy", measures.cross_entropy)
        return total

    def held_out(self, output: Output) -> tuple[Tensor, int]:
        """The cross-entropy, which compares with that of a run without a teacher."""
        measures = self._compare(output)[1]
        output.record("divergence", measures.divergence)
        output.record("teacher_loss", measures.teacher_cross_entropy)
        return measures.cross_entropy.sum(), len(measures.cross_entropy)

    @property
    def validates_cross_entropy(self) -> bool:
        return type(self).held_out is Distillation.held_out

    @property
    def _teacher(self) -> Decoder:
        assert self.context.second_model is not None
        return self.context.second_model

    def _compare(self, output: Output) -> tuple[Tensor, Measures]:
        settings, model, given = self.settings, output.model, output.batch.given
        divergence = Divergence(
            model.ops,
            settings.beta or 0.0,
            settings.temperature or 1.0,
            settings.cross_entropy or 0,
        )
        student = Predictor(output.hidden, output.head, model.loss.cap)
        teacher = Predictor(given["teacher_states"], given["teacher_head"], self._teacher.loss.cap)
        return divergence(student, teacher, output.batch.targets.ids)
