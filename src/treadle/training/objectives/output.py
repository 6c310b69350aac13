"""What the model made of one micro-batch, as an objective reads it."""

from copy import copy
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from treadle.errors import InputError
from treadle.model.decoder import Auxiliary, Decoder
from treadle.model.loss import FusedLoss
from treadle.training.feed import MicroBatch, to_device
from treadle.training.objectives.means import Means

_TRAINERS_METRICS = ("step", "tokens", "loss", "lr", "grad_norm")


@dataclass(frozen=True)
class Output:
    """A value "for each target" is a tensor whose first dimension is the micro-batch's target
    tokens, row after row. Prompts and padding are not among them.
    """

    model: Decoder
    batch: MicroBatch
    means: Means
    states: Tensor
    """The final states as the head takes them: [sequences, length, width]."""
    head: Tensor
    of_blocks: list[Auxiliary]

    def cross_entropy(self, weights: Tensor | None = None, temperature: float = 1.0) -> Tensor:
        """Its `sum`, each target's times a constant weight. Its gradient has `train.z_loss`."""
        loss, states = self._at(temperature)
        return loss(states, self.head, replace(self.batch.targets, weights=weights))

    def log_probs(self, temperature: float = 1.0) -> Tensor:
        """For each target. Every call costs a pass through the head."""
        loss, states = self._at(temperature)
        return loss.log_probs(states, self.head, self.batch.targets)

    def _at(self, temperature: float) -> tuple[FusedLoss, Tensor]:
        """Dividing the states and any cap divides the logits."""
        if temperature == 1:
            return self.model.loss, self.states
        loss = copy(self.model.loss)
        loss.cap = loss.cap and loss.cap / temperature
        return loss, self.states / temperature

    @property
    def hidden(self) -> Tensor:
        """The final state for each target."""
        states, ranks = self.batch.targets.select(self.states), self.model.loss.vocabulary.ranks
        if ranks > 1 and states.requires_grad:
            states = states.view_as(states)
            # Tensor-parallel ranks add up these gradients, and each computes all of this one.
            states.register_hook(lambda gradient: gradient / ranks)
        return states

    def auxiliary(self, name: str) -> list[Tensor]:
        """For each target, what each block that has such an output returned under `name`."""
        if self.model.loss.vocabulary.ranks > 1:
            raise InputError("A loss of blocks' outputs does not combine with parallel.tensor.")
        found = [self.batch.targets.select(own[name]) for own in self.of_blocks if name in own]
        if not found:
            raise InputError(f"The objective needs an output '{name}', which no block returns.")
        return found

    def array(self, name: str) -> Tensor:
        """The rows' array of that name, for each target."""
        pieces = [row.arrays[name][row.targets >= 0] for row in self.batch.rows]
        values = np.concatenate(pieces) if pieces else np.zeros(0, np.float32)
        return to_device(torch.from_numpy(values), self.states.device)

    def sum(self, values: Tensor) -> Tensor:
        """The sum of a value for each target: [1], or one for each packed worker."""
        return torch.stack([own.float().sum() for own in values.split(self.batch.targets.counts)])

    def row_sums(self, values: Tensor) -> Tensor:
        """The sum of a value for each target, for each of `batch.rows`."""
        if not self.batch.rows:
            return values  # Empty, and still in the graph: an idle rank joins the backward pass.
        counts = [int(np.count_nonzero(row.targets >= 0)) for row in self.batch.rows]
        return torch.stack([own.sum() for own in values.split(counts)])

    def record(self, name: str, values: Tensor) -> None:
        """Log the mean of all values of this name in the step, or in the held-out rows."""
        if name in _TRAINERS_METRICS:
            raise InputError(f"An objective cannot record '{name}': the trainer logs that itself.")
        self.means.add(name, values)
