"""Direct preference optimization, with its length-normalised and reference-free variants."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.model.decoder import Decoder
from treadle.training.feed import MicroBatch, to_device
from treadle.training.objectives.base import Objective, forward
from treadle.training.objectives.output import Output


class DPO(Objective):
    """Each group of rows is a chosen answer and a rejected one."""

    def count(self, batch: MicroBatch) -> Sequence[int]:
        return (len(batch.groups),)

    def prepare(self, model: Decoder, batch: MicroBatch) -> MicroBatch:
        if self.settings.reference_free:
            return batch
        with self.reference(model) as reference:
            scores = forward(reference, batch, self._scores)
        return replace(batch, given={**batch.given, "reference": scores})

    def loss(self, output: Output) -> Tensor:
        beta, scores = self.settings.beta, self._scores(output)
        assert beta is not None, "the recipe is not resolved"
        chosen, rejected = (beta * (scores - output.batch.given.get("reference", 0))).unbind(1)
        margins = chosen - rejected
        output.record("accuracy", _wins(margins))
        output.record("margin", margins)
        output.record("chosen_reward", chosen)
        output.record("rejected_reward", rejected)
        output.record("ranking_accuracy", _wins(scores[:, 0] - scores[:, 1]))
        return -F.logsigmoid(margins - (self.settings.margin or 0)).sum()

    def held_out(self, output: Output) -> tuple[Tensor, int]:
        return DPO.loss(self, output), len(output.batch.groups)

    def _scores(self, output: Output) -> Tensor:
        """[pairs, 2]: each answer's log-probability, or the mean of its tokens'."""
        batch, scores = output.batch, output.row_sums(output.log_probs())
        if self.settings.length_normalized:
            lengths = [np.count_nonzero(row.targets >= 0) for row in batch.rows]
            scores = scores / to_device(torch.tensor(lengths), scores.device)
        places = torch.tensor(batch.groups, dtype=torch.int64).view(-1, 2)
        return scores[to_device(places, scores.device)]


def _wins(margins: Tensor) -> Tensor:
    """A tie counts as half, so that a model that still is its reference scores 0.5."""
    return (margins.sign() + 1) / 2
