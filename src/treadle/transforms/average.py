"""An average of the weights over steps, which stands for the model wherever that is judged.

Each slice keeps its own among its state, so checkpoints and layouts need know nothing of it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from treadle.model.steps import StepAction, StepSettings
from treadle.model.weights import AVERAGE
from treadle.parallel.slices import ParameterSlice


class WeightAverage(StepAction):
    def __init__(self, parts: Sequence[ParameterSlice]) -> None:
        self._parts = parts
        for part in parts:
            part.state[AVERAGE] = torch.zeros_like(part.weight)

    def after_update(self, controls: StepSettings) -> None:
        if controls.share_of_average > 0:
            averages = [part.state[AVERAGE] for part in self._parts]
            weights = [part.weight for part in self._parts]
            torch._foreach_lerp_(averages, weights, controls.share_of_average)


@contextmanager
def averaged(parts: Sequence[ParameterSlice]) -> Iterator[None]:
    """Have the model compute with the average of its weights, if it keeps one."""
    _swap(parts)
    try:
        yield
    finally:
        _swap(parts)


def _swap(parts: Sequence[ParameterSlice]) -> None:
    """One tensor at a time, so that there is no third copy of the model."""
    for part in parts:
        if AVERAGE in part.state:
            weight = part.weight.clone()
            part.weight.copy_(part.state[AVERAGE])
            part.state[AVERAGE].copy_(weight)
