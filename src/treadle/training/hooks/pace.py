"""Keeping steps even: warnings for slow ones, and garbage collection at set times."""

import gc
import statistics
import sys
from collections import Counter, deque

from treadle.data.order.stages import Stages
from treadle.run_folder import Result
from treadle.training.hooks.base import Hook, RunInfo, StepReport

SLOW_FACTOR = 5.0
SLOW_MARGIN_SECONDS = 2.0
SETTLING_STEPS = 2  # These compile and allocate.
USUAL_OF_AT_LEAST = 3


class SlownessHook(Hook):
    """Warns on the rank that is slow, the 1st, 2nd, 4th, 8th... time."""

    def __init__(self, run: RunInfo) -> None:
        self._run = run
        self._recent: deque[float] = deque(maxlen=50)
        self._counts: Counter[str] = Counter()
        self._stages, self._since = Stages(run.recipe, run.steps), run.start_step

    def on_step(self, report: StepReport) -> None:
        logging = self._run.recipe.logging
        if self._stages.at(report.step).size != self._stages.at(report.step - 1).size:
            self._recent.clear()  # Another size takes another time.
            self._since = report.step - 1
        limit = logging.slow_step or self._usual_limit()
        if report.data_seconds > logging.slow_data:
            waited = f"waited {report.data_seconds:.3g} s for its rows"
            self._warn("slow data", report, f"{waited}, over {logging.slow_data:.3g} s")
        if limit is not None and report.seconds > limit:
            self._warn("slow step", report, f"took {report.seconds:.3g} s, over {limit:.3g} s")
        if report.step > self._since + SETTLING_STEPS:
            self._recent.append(report.seconds)

    def _usual_limit(self) -> float | None:
        if len(self._recent) < USUAL_OF_AT_LEAST:
            return None
        # The mean, because a host that runs ahead of its GPU pays for many steps in one.
        usual = statistics.fmean(self._recent)
        return max(SLOW_FACTOR * usual, usual + SLOW_MARGIN_SECONDS)

    def _warn(self, kind: str, report: StepReport, what: str) -> None:
        self._counts[kind] += 1
        count = self._counts[kind]
        if count.bit_count() == 1:
            where = f" on rank {self._run.rank}" if self._run.world_size > 1 else ""
            tally = f" ({count} times so far)" if count > 1 else ""
            # Not console.warn, which speaks only for rank 0.
            print(f"warning: {kind}{where}: step {report.step} {what}{tally}", file=sys.stderr)


class GarbageHook(Hook):
    """Left to Python, each rank pauses at its own time, and all the others wait for it."""

    def __init__(self, every: int) -> None:
        self._every = every
        self._first_step = 1
        self._was_enabled = False

    def on_start(self, run: RunInfo) -> None:
        self._first_step = run.start_step + 1
        self._was_enabled = gc.isenabled()
        gc.disable()

    def on_step(self, report: StepReport) -> None:
        if report.step % self._every == 0:
            gc.collect()
        elif report.step == self._first_step:
            gc.collect(generation=0)  # What compiling left behind.

    def on_end(self, result: Result) -> None:
        if self._was_enabled:
            gc.enable()
