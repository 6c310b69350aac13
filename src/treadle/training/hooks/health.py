"""Counting bad steps and time without making the host wait on every step."""

from time import perf_counter

import torch

from treadle.checkpoint.manifest import RunState
from treadle.planning.cadence import Cadence
from treadle.training.hooks.base import Hook, StepReport


class DivergedError(Exception):
    """Raised on all ranks at the same step. The run's result is then `diverged`."""


class Health(Hook):
    """Goes early. On steps where other hooks act, it waits for the device and updates `state`."""

    def __init__(self, state: RunState, cadence: Cadence, max_bad_steps: int) -> None:
        self._state, self._cadence, self._limit = state, cadence, max_bad_steps
        self._unread: list[StepReport] = []
        self._is_asked = False

    def on_step(self, report: StepReport) -> None:
        self._state.train_seconds += report.seconds
        self._unread.append(report)
        step, cadence = report.step, self._cadence
        self._is_asked |= cadence.logs(step) or cadence.saves(step)
        if report.is_last or (self._is_asked and cadence.meets(step)):
            self.count_steps()
        elif cadence.logs(step):  # For the line's speed. Other workers' norms are not known yet.
            self._read([report])

    def _read(self, reports: list[StepReport]) -> list[bool]:
        started = perf_counter()
        are_good = torch.stack([report.grad_norm for report in reports]).isfinite().tolist()
        self._state.train_seconds += perf_counter() - started
        return are_good

    def count_steps(self) -> None:
        state = self._state
        if not self._unread:
            return
        are_good = self._read(self._unread)
        self._unread, self._is_asked = [], False
        for is_good in are_good:
            state.skipped_steps += not is_good
            state.bad_steps_in_a_row = 0 if is_good else state.bad_steps_in_a_row + 1
            if state.bad_steps_in_a_row >= self._limit:
                raise DivergedError(
                    f"the loss or the gradients were not finite for {self._limit} steps in a row"
                )
