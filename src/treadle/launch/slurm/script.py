"""The `sbatch` script of a job."""

import os
import re
import sys
from pathlib import Path
from shlex import join, quote

from treadle.errors import InputError
from treadle.launch.frozen_code import frozen_code_path
from treadle.launch.slurm.job import JOB_VARIABLE, Job, job_name

# Written out, because the job has another working folder and a site may export nothing to it.
_CACHE_VARIABLES = ("TREADLE_CACHE", "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE")


def log_path(job: Job, job_id: str) -> Path:
    return job.folder / (f"{job_id}-*.log" if job.shards else f"{job_id}.log")


def sbatch_arguments(job: Job) -> list[str]:
    log = str(job.folder).replace("%", "%%") + ("/%A-%a.log" if job.shards else "/%j.log")
    arguments = [
        f"--job-name={job_name(job.folder)}",
        *job.options.sbatch_arguments(),
        *([f"--mem={job.memory_gib}G"] if job.memory_gib and not job.options.has_memory else []),
        *([f"--array=0-{job.shards - 1}"] if job.shards else []),
        *([f"--signal=B:USR1@{job.options.grace_seconds}"] if job.run else []),
        "--requeue",
        f"--output={log}",
        "--open-mode=append",
    ]
    for argument in arguments:
        if re.search(r"[\\\x00-\x1f]", argument):
            raise InputError(
                f"Slurm cannot take a backslash or a control character, as in {argument!r}. "
                "Choose another name."
            )
    return arguments


def render_script(job: Job) -> str:
    python = quote(sys.executable)
    shard = f' --shard "$SLURM_ARRAY_TASK_ID/{job.shards}"' if job.shards else ""
    cpus = f" --cpus-per-task={job.options.cpus}" if job.options.cpus else ""
    caches = {name: os.environ[name] for name in _CACHE_VARIABLES if os.environ.get(name)}
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH {quote(argument)}" for argument in sbatch_arguments(job)),
        "set -eu",
        "",
        "# Python imports treadle from here: the code as it was when the job was submitted.",
        f"cd {quote(str(job.code or frozen_code_path(job.folder)))}",
        "unset PYTHONSAFEPATH",
        "",
        "# Everything was downloaded before the job was queued.",
        'export HF_HUB_OFFLINE=1 HF_DATASETS_OFFLINE=1 WANDB_MODE="${WANDB_MODE:-offline}"',
        *(f"export {k}={quote(str(Path(v).expanduser().absolute()))}" for k, v in caches.items()),
        'export OMP_NUM_THREADS="${OMP_NUM_THREADS:-${SLURM_CPUS_PER_TASK:-1}}"',
        f"export {JOB_VARIABLE}={quote(str(job.folder))}",
        "",
        "# The supervisor passes signals on, and requeues the job until the command is done.",
        f"exec {python} -m treadle.launch.slurm.supervisor \\",
        f"  srun --export=ALL --kill-on-bad-exit=1{cpus} \\",
        f"  {python} -m treadle {join(job.arguments)}{shard}",
    ]
    return "\n".join(lines) + "\n"
