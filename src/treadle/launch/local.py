"""Training on the machine where the command runs."""

import gc
import os
import time
from pathlib import Path

from treadle.console import warn
from treadle.errors import InputError, TreadleError
from treadle.launch.processes import train_in_processes
from treadle.launch.rank import train_as_rank
from treadle.launch.signals import handling, interrupt
from treadle.launch.slurm.ranks import rank_variables
from treadle.launch.slurm.training import side_job_spawner
from treadle.locks import busy_error, is_locked
from treadle.parallel.devices import require_device
from treadle.recipe.schema import Recipe
from treadle.run_folder import Result, RunFolder


def train_here(
    recipe: Recipe,
    out: Path,
    *,
    nproc: int | None = None,
    stop_at: int | None = None,
    continue_from: Path | None = None,
) -> Result:
    """Train in this process, in `nproc` new ones, or as one rank of a torchrun or srun."""
    started = time.monotonic()
    if nproc is not None and nproc < 1:
        raise InputError(f"--nproc must be at least 1, not {nproc}.")
    os.environ.update(rank_variables(os.environ))
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        if nproc not in (None, 1):
            raise InputError(
                "This command is already one of several processes of torchrun or srun. "
                "Leave out --nproc, and have that launcher start one process for each device."
            )
        return train_as_rank(
            recipe, out, stop_at=stop_at, continue_from=continue_from, started=started
        )

    while True:
        before = _backed_off(out)
        try:
            return _attempt(recipe, out, nproc or 1, stop_at, continue_from, started)
        except TreadleError as error:
            if _backed_off(out) == before:
                raise
            warn(str(error))
        gc.collect()  # The failed attempt's tensors lie in reference cycles.


def _backed_off(out: Path) -> bytes | None:
    path = RunFolder(Path(out).expanduser()).backed_off
    return path.read_bytes() if path.exists() else None


def _attempt(
    recipe: Recipe,
    out: Path,
    nproc: int,
    stop_at: int | None,
    continue_from: Path | None,
    started: float,
) -> Result:
    with handling(interrupt):  # Until the run is under way there is nothing to save.
        if nproc == 1:
            from treadle.training.run import launch_run

            spawn = side_job_spawner(recipe)
            return launch_run(
                recipe,
                out,
                stop_at=stop_at,
                continue_from=continue_from,
                spawn=spawn,
                started=started,
            )
        if not RunFolder(out).result.exists():
            require_device(recipe.train.device)
        resolved, result = check_run(recipe, out, nproc, continue_from)
        if result:
            return result
        if is_locked(out):
            raise busy_error(out)
        return train_in_processes(
            resolved, out, nproc, stop_at=stop_at, continue_from=continue_from, started=started
        )


def check_run(
    recipe: Recipe, out: Path, devices: int, continue_from: Path | None
) -> tuple[Recipe, Result | None]:
    """Check, download and tokenize once, before any device waits on it.

    Returns the resolved recipe, and the run's result if nothing is left to do.
    """
    from treadle.parallel.layout import check_layout
    from treadle.planning.preflight import preflight
    from treadle.planning.resume import check_folder
    from treadle.training.run import train

    prepared = preflight(recipe, out, continue_from)
    if check_folder(prepared, out, continue_from):
        return prepared.recipe, train(prepared.recipe, out)  # Says so, and takes in late scores.
    check_layout(prepared.recipe, devices)
    return prepared.recipe, None
