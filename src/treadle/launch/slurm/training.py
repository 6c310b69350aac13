"""A run as a Slurm job, and its separate evaluations as jobs of their own."""

import os
from collections.abc import Callable
from pathlib import Path

from treadle.console import note, warn
from treadle.errors import TreadleError
from treadle.launch.frozen_code import frozen_plugin_flags
from treadle.launch.slurm.job import JOB_VARIABLE, Job, job_folder
from treadle.launch.slurm.memory import evaluation_gib, training_gib
from treadle.launch.slurm.options import SlurmOptions
from treadle.launch.slurm.submission import submit
from treadle.recipe.schema import Recipe


def training_job(
    recipe: Recipe,
    out: Path,
    options: SlurmOptions,
    *,
    stop_at: int | None = None,
    continue_from: Path | None = None,
    code: Path | None = None,
) -> Job:
    """The job that trains `recipe`, which must have been through `preflight`, in `out`."""
    folder = job_folder(out)
    arguments = ["train", str(folder / "recipe.yaml"), "--out", str(folder.parent)]
    if stop_at is not None:
        arguments += ["--stop-at", str(stop_at)]
    if continue_from is not None:
        arguments += ["--continue-from", str(continue_from.resolve())]
    arguments += frozen_plugin_flags()
    files = {"recipe.yaml": recipe.to_yaml()}
    return Job(
        folder,
        tuple(arguments),
        options,
        files,
        code,
        run=folder.parent,
        stop_at=stop_at,
        memory_gib=training_gib(recipe, options),
    )


def side_job_spawner(recipe: Recipe) -> Callable[[list[str], str], None] | None:
    """Inside a job of ours, a function that queues a treadle command as a job of one process."""
    if JOB_VARIABLE not in os.environ:
        return None
    parent = Job.load(Path(os.environ[JOB_VARIABLE]))
    options = parent.options.for_one_process()

    def spawn(arguments: list[str], name: str) -> None:
        try:
            gib = evaluation_gib(recipe, options) if parent.memory_gib else None
            folder = parent.folder / name
            command = (*arguments, *frozen_plugin_flags())
            job = Job(folder, command, options, code=parent.code, memory_gib=gib)
            note(f"{name} is Slurm job {submit(job).job_id}.")
        except TreadleError as error:  # A full queue must not end the training.
            warn(f"{name} was not submitted: {error}")

    return spawn
