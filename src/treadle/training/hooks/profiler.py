"""Scheduled `torch.profiler` traces."""

import warnings

from torch import profiler

from treadle.console import note
from treadle.files import write_text
from treadle.recipe.housekeeping import Profile
from treadle.run_folder import Result
from treadle.training.hooks.base import Hook, RunInfo, StepReport


class ProfilerHook(Hook):
    """Each rank writes a Chrome trace and a table of operators, named after the last step in it."""

    def __init__(self, run: RunInfo, options: Profile) -> None:
        self._run = run
        self._options = options
        self._step = run.start_step
        self._profiler: profiler.profile | None = None

    def on_start(self, run: RunInfo) -> None:
        options = self._options
        schedule = profiler.schedule(
            wait=options.wait, warmup=options.warmup, active=options.active, repeat=options.repeat
        )
        self._profiler = profiler.profile(
            # The schedule counts the run's steps, so that a resumed run does not record again.
            schedule=lambda done: schedule(run.start_step + done),
            on_trace_ready=self._save,
            profile_memory=options.memory,
            record_shapes=options.shapes,
            with_stack=options.stack,
            with_flops=options.flops,
        )
        # Torch warns that each recording drops the one before it, which is what we want.
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        self._profiler.start()

    def on_step(self, report: StepReport) -> None:
        self._step = report.step
        if report.is_last:
            self._stop()
        elif self._profiler is not None:
            self._profiler.step()

    def on_end(self, result: Result) -> None:
        self._stop()

    def _stop(self) -> None:
        if self._profiler is not None:
            self._profiler.stop()
            self._profiler = None

    def _save(self, trace: profiler.profile) -> None:
        folder = self._run.folder.path / "profile"
        folder.mkdir(exist_ok=True)
        name = f"step-{self._step}-rank-{self._run.rank}"
        trace.export_chrome_trace(str(folder / f"{name}.json"))
        device = "device" if self._run.device.startswith("cuda") else "cpu"
        operators = trace.key_averages(group_by_input_shape=self._options.shapes)
        write_text(folder / f"{name}.txt", operators.table(f"self_{device}_time_total", 40))
        note(f"step {self._step}: wrote the profile {folder / name}.json")
