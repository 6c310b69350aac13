"""`treadle train`."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from treadle.cli.output import JsonFlag, show
from treadle.cli.plugin_flag import PluginFlag
from treadle.cli.slurm_options import NO_SLURM, SlurmFlags, submit_and_show
from treadle.console import outliving, short_count
from treadle.errors import InputError
from treadle.importers.detect import read_recipe
from treadle.launch.local import check_run, train_here
from treadle.launch.outcome import exit_code
from treadle.launch.slurm.job import JOB_VARIABLE, job_folder
from treadle.launch.slurm.submission import poll
from treadle.launch.slurm.training import training_job
from treadle.locks import busy_error, is_locked
from treadle.plugins.registry import load_plugins
from treadle.recipe.objective import headline
from treadle.recipe.schema import Recipe
from treadle.run_folder import Result, RunFolder

NprocFlag = Annotated[
    int | None,
    Parameter(help="Processes on this machine, or on each Slurm node: one for each device."),
]


def train(
    recipe: Path,
    /,
    *overrides: str,
    out: Path,
    nproc: NprocFlag = None,
    stop_at: int | None = None,
    continue_from: Path | None = None,
    slurm: SlurmFlags = NO_SLURM,
    plugin: PluginFlag = (),
    json: JsonFlag = False,
) -> int:
    """Train a recipe, or continue where it stopped.

    Parameters
    ----------
    recipe
        A treadle recipe, or another trainer's file that `treadle import` reads.
    overrides
        Changes to the recipe, as KEY=VALUE.
    out
        The run's folder.
    stop_at
        Save and stop after this step, with exit code 75. The schedule stays that of the whole run.
    continue_from
        A checkpoint of another run, which this one continues exactly, as to a greater length.
    """
    load_plugins(plugin)
    return run_recipe(
        read_recipe(recipe, overrides),
        out,
        nproc=nproc,
        stop_at=stop_at,
        continue_from=continue_from,
        slurm=slurm,
        as_json=json,
    )


def run_recipe(
    recipe: Recipe,
    out: Path,
    *,
    nproc: int | None = None,
    stop_at: int | None = None,
    continue_from: Path | None = None,
    slurm: SlurmFlags = NO_SLURM,
    as_json: bool = False,
) -> int:
    """Train here or submit a job, print what came of it, and return the exit code."""
    if stop_at is not None and stop_at < 1:
        raise InputError(f"--stop-at must be at least 1, the first update, not {stop_at}.")
    out = out.expanduser()
    continue_from = continue_from and continue_from.expanduser()
    options = slurm.options(nproc)
    if options is None:
        result = train_here(recipe, out, nproc=nproc, stop_at=stop_at, continue_from=continue_from)
        # Launchers kill all ranks when one exits with a code, so only rank 0 has one.
        return show_result(result, out, as_json) if os.environ.get("RANK", "0") == "0" else 0
    is_new = not RunFolder(out).result.exists()
    if is_new:  # Tokenizing can take hours. A run that has ended needs no device.
        options.check_device(recipe.train.device, is_dry_run=slurm.dry_run)
    resolved, done = check_run(recipe, out, options.processes, continue_from)
    done = done or _stopped_past(RunFolder(out), stop_at)
    if done:
        return show_result(done, out, as_json)
    if not slurm.dry_run and is_locked(out) and not poll([job_folder(out)]):
        raise busy_error(out)
    options.warn_of_cpu_training()
    if not is_new:
        options.check_device(resolved.train.device, is_dry_run=slurm.dry_run)
    job = training_job(resolved, out, options, stop_at=stop_at, continue_from=continue_from)
    submit_and_show(job, dry_run=slurm.dry_run, as_json=as_json)
    return 0


def _stopped_past(folder: RunFolder, stop_at: int | None) -> Result | None:
    result = folder.read_result()
    has_stopped = result and result.status == "stopped" and stop_at and result.steps >= stop_at
    return result if has_stopped else None


@outliving("stdout")  # The exit code tells of the run, whether or not anybody still reads.
def show_result(result: Result, out: Path, as_json: bool) -> int:
    folder = RunFolder(out)
    progress = f"{result.steps} steps, {short_count(result.tokens)} tokens"
    if result.status == "finished":
        loss = "" if result.val_loss is None else f", val_loss {result.val_loss:.4f}"
        lines = [f"Finished: {progress}{loss}{headline(result.val_metrics)}."]
        lines += [f"Model: {folder.model}"]
        lines += [f"A hook ended it: {result.reason}"] if result.reason else []
        lines += [f"Report: {folder.report}"] if folder.report.exists() else []
    else:
        lines = [f"{result.status.capitalize()} after {progress}: {result.reason}"]
        if result.status == "stopped" and JOB_VARIABLE not in os.environ:
            lines.append("Run the command again to continue.")
    show({"out": out, **asdict(result)}, "\n".join(lines), as_json=as_json)
    return exit_code(result)
