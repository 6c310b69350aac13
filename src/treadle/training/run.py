"""`train`: check what can be checked, take the folder, and find where to start."""

import os
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from treadle.console import note, outliving, warn
from treadle.errors import InputError
from treadle.locks import folder_lock
from treadle.parallel.devices import require_device
from treadle.parallel.layout import check_layout
from treadle.planning.preflight import preflight
from treadle.planning.resume import check_folder
from treadle.planning.task_scores import join_scores
from treadle.recipe.schema import Recipe
from treadle.reports.run import write_run_report
from treadle.run_folder import Result, RunFolder
from treadle.training.hooks.base import Hook
from treadle.training.hooks.benchmarks import Spawn
from treadle.training.stopping import Stopper


def train(
    recipe: Recipe | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    stop_at: int | None = None,
    hooks: Sequence[Hook] = (),
    continue_from: str | os.PathLike[str] | None = None,
) -> Result:
    """Train in this process, or as one rank of the job that torchrun's variables describe.

    A run that `out` already holds is resumed, or its result returned if it has ended.
    `stopped` and `diverged` are results; a failure is raised. `continue_from` starts `out` as the
    exact continuation of another run or checkpoint.
    """
    return launch_run(recipe, out, stop_at=stop_at, hooks=hooks, continue_from=continue_from)


@outliving("stdout", "stderr")
def launch_run(
    recipe: Recipe | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    stop_at: int | None = None,
    hooks: Sequence[Hook] = (),
    continue_from: str | os.PathLike[str] | None = None,
    spawn: Spawn | None = None,
    started: float | None = None,
) -> Result:
    """`train` for treadle's own launchers. It is not public.

    `spawn` starts separate evaluations elsewhere. `started` is the `time.monotonic()` from which
    `train.time_limit` counts, by default now.
    """
    started = time.monotonic() if started is None else started
    if stop_at is not None and stop_at < 1:
        raise InputError(f"--stop-at must be a step from 1 on, not {stop_at}.")
    folder = RunFolder(Path(out).expanduser().absolute())
    earlier = None if continue_from is None else Path(continue_from).expanduser().absolute()
    recipe = recipe if isinstance(recipe, Recipe) else Recipe.load(recipe)
    if not folder.result.exists():
        require_device(recipe.train.device)
    prepared = preflight(recipe, folder.path, earlier)
    processes = int(os.environ.get("WORLD_SIZE", "1"))
    if processes == 1 and folder.result.exists():  # A run that has ended needs no torch to say so.
        with folder_lock(folder.path):
            if result := check_folder(prepared, folder.path, earlier):
                note(f"{folder.path} has already {result.status}.")
                _catch_up(folder, prepared.recipe)
                return result
    check_layout(prepared.recipe, processes)
    with Stopper(started, prepared.recipe.train.time_limit, stop_at) as stopper:
        from treadle.training.attempt import attempt

        return attempt(prepared, folder, earlier, stopper, hooks, spawn)


def _task_names(recipe: Recipe) -> Counter[str]:
    return Counter(task.label or task.name for task in recipe.eval.tasks)


def _catch_up(folder: RunFolder, recipe: Recipe) -> None:
    """Take in scores that came after the run's end, and write the report if a kill came first."""
    if joined := join_scores(folder):
        note(f"Added the scores of step {', '.join(str(record['step']) for record in joined)}.")
    if joined if folder.report.exists() else recipe.logging.report:
        write_run_report([folder.path], folder.report)
    if (asked := _task_names(recipe)) and asked - _task_names(Recipe.load(folder.recipe)):
        warn(
            "eval.tasks has a new task, but a run that has ended scores nothing more. "
            f"Use `treadle eval {folder.path} --task ...`."
        )
