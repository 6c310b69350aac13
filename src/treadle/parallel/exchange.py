"""What gossip and DiLoCo have in common: the workers' weights, their mean, and the bytes sent."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from treadle.architecture.shape import Shape
from treadle.model.steps import StepAction
from treadle.parallel.slices import ParameterSlice
from treadle.parallel.stacks import stacked_state
from treadle.parallel.traffic import bytes_sent
from treadle.parallel.workers import Workers
from treadle.recipe.workers import Diloco, Gossip


class Exchange(StepAction):
    def __init__(
        self,
        settings: Gossip | Diloco,
        shape: Shape,
        parts: Sequence[ParameterSlice],
        workers: Workers,
    ) -> None:
        self.workers, self._exchanged, self._shape = workers, settings, shape
        by_name = defaultdict(list)
        for part in parts:
            if part.weight.numel():  # A shard may be empty, and then is in every worker.
                by_name[part.name].append(part)
        self._of_workers = {own[0]: own for own in by_name.values()}
        self._parts = list(self._of_workers)
        """Those of this rank's first worker. Their `of_workers` has the others' weights too."""

    def start(self) -> None:
        """The weights have been set to a run's first, which all workers share."""

    def metrics(self, step: int) -> dict[str, float]:
        """What each worker has sent so far, counted as if it had a machine to itself."""
        return {"bytes_sent": bytes_sent(self._exchanged, self._shape, step)}

    def average_into(self, means: Sequence[Tensor]) -> float:
        """Write the workers' mean weights, and return their RMS distance from them."""
        self.finish_transfers()
        workers, are_alike = self.workers, self._are_alike()
        squares = torch.zeros((), device=workers.world.device)
        for part, mean in zip(self._parts, means, strict=True):
            if are_alike:
                mean.copy_(part.weight)
            else:
                workers.sum(torch.sum(part.of_workers, dim=0, out=mean))().div_(workers.count)
                squares += (part.of_workers - mean).square_().sum()
                if workers.world.across is not None:  # All may take longer than parallel.timeout.
                    squares.item()
                    workers.world.ticks += 1
        return math.sqrt(sum(workers.world.gather(squares.item())) / workers.count)

    @contextmanager
    def as_mean(self) -> Iterator[float]:
        """The same for a sharded worker, whose own model has the mean for a while."""
        self.finish_transfers()
        means = [torch.empty_like(part.weight) for part in self._parts]
        distance = self.average_into(means)
        self._swap(means)
        try:
            yield distance
        finally:
            self._swap(means)

    def _swap(self, others: list[Tensor]) -> None:
        for part, other in zip(self._parts, others, strict=True):
            weight = part.weight.clone()
            part.weight.copy_(other)
            other.copy_(weight)

    def _are_alike(self) -> bool:
        """Whether all workers are known to have the same weights, whose mean needs no transfer."""
        return False

    def _add_state(self, part: ParameterSlice, role: str) -> Tensor:
        """Zeros for each of this rank's workers, which checkpoints hold."""
        return stacked_state(self._of_workers[part], role)
