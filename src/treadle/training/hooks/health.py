"""Counting bad steps and time without making the host wait on every step."""

from time import perf_counter

import torch
from torch import Tensor

from treadle.checkpoint.manifest import RunState
from treadle.planning.cadence import Cadence
from treadle.training.hooks.base import Hook, StepReport


class DivergedError(Exception):
    """Raised on all ranks at the same step. The run's result is then `diverged`."""


class Health(Hook):
    """Goes first. On steps where other hooks act, it waits for the device and updates `state`."""

    def __init__(self, state: RunState, cadence: Cadence, max_bad_steps: int) -> None:
        self._state, self._cadence, self._limit = state, cadence, max_bad_steps
        self._unread: list[Tensor] = []

    def on_step(self, report: StepReport) -> None:
        self._state.train_seconds += report.seconds
        self._unread.append(report.grad_norm)
        if report.is_last or self._cadence.logs(report.step) or self._cadence.saves(report.step):
            self.count_steps()

    def count_steps(self) -> None:
        state = self._state
        if not self._unread:
            return
        started = perf_counter()
        are_good = torch.stack(self._unread).isfinite().tolist()
        state.train_seconds += perf_counter() - started
        self._unread.clear()
        for is_good in are_good:
            state.skipped_steps += not is_good
            state.bad_steps_in_a_row = 0 if is_good else state.bad_steps_in_a_row + 1
            if state.bad_steps_in_a_row >= self._limit:
                raise DivergedError(
                    f"the loss or the gradients were not finite for {self._limit} steps in a row"
                )
