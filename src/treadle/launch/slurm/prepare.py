"""`treadle prepare` as a job array."""

from collections.abc import Sequence
from pathlib import Path

from treadle.errors import InputError
from treadle.launch.slurm.job import Job, job_folder
from treadle.launch.slurm.options import SlurmOptions


def prepare_job(arguments: Sequence[str], out: Path, shards: int, options: SlurmOptions) -> Job:
    """An array whose task I runs `treadle prepare ARGUMENTS --out OUT --shard I/N`.

    The paths among `arguments` must be absolute, and a hub tokenizer must be in the cache.
    """
    if shards < 1:
        raise InputError(f"An array needs at least one shard, not {shards}.")
    if options.processes > 1 or options.grace:
        raise InputError("Each shard is one process that only tokenizes: drop --nodes and --grace.")
    folder = job_folder(out)
    return Job(folder, ("prepare", *arguments, "--out", str(folder.parent)), options, shards=shards)
