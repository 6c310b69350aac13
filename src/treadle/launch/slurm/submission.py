"""Submitting jobs exactly once, finding them again and cancelling them."""

import os
import pwd
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from treadle.console import warn
from treadle.errors import InputError
from treadle.launch.frozen_code import freeze_code
from treadle.launch.slurm.client import QueuedJob, SlurmError, call, cancel_jobs, queued_jobs
from treadle.launch.slurm.job import JOB_FORMAT, Job, job_name
from treadle.launch.slurm.script import log_path, render_script, sbatch_arguments
from treadle.locks import folder_lock
from treadle.ownership import is_manifest, require_replaceable, write_output

_CONTROLLER_TROUBLE = ("Unable to contact", "timed out", "no answer", "Zero Bytes")
_SCHEDULER_PAUSES = (0, 1, 3)  # Seconds before each query.
_COMPLETING_PAUSES = (0, 2, 4, 8, 16, *[30] * 9)


@dataclass(frozen=True)
class Submission:
    job_id: str
    is_new: bool
    """False if the job was in the queue already."""
    state: str
    script: Path
    log: Path


def submit(job: Job, *, check_queue: bool = True) -> Submission:
    """Queue `job`, unless the queue holds its folder's job; that one is then left as it is.

    `check_queue=False` spares the query, for a caller that has just seen `poll` miss this folder
    and holds a lock that keeps others from submitting it.
    """
    sbatch_arguments(job)  # Refuses a bad name before anything is written.
    script = job.folder / "job.sbatch"
    if not is_manifest(job.folder / "job.json", JOB_FORMAT, "arguments"):
        require_replaceable(script, *(job.folder / name for name in ("job.json", *job.files)))
    job = replace(job, code=job.code or freeze_code(job.folder))
    with folder_lock(job.folder, wait=True):
        if check_queue and (queued := _settled_job(job.folder)):
            _require_same_work(job, queued)
            return Submission(queued.id, False, queued.state, script, log_path(job, queued.id))
        for name, text in job.files.items():
            write_output(job.folder / name, text)
        try:
            job_id = _send(job, script)
        except InputError as error:
            # Some clusters give memory only with cores or nodes, and some have less than this.
            is_ours = job.memory_gib and not job.options.has_memory
            if not (is_ours and "mem" in str(error.__cause__).lower()):
                raise
            warn(f"Slurm refused --mem={job.memory_gib}G, so the job takes the cluster's default.")
            job_id = _send(replace(job, memory_gib=None), script)
    return Submission(job_id, True, "PENDING", script, log_path(job, job_id))


def _send(job: Job, script: Path) -> str:
    job.save()
    write_output(script, render_script(job))
    try:
        # The options go on the command line too, where they beat any SBATCH_* variable.
        answer = call("sbatch", "--parsable", *sbatch_arguments(job), str(script))
    except SlurmError as error:
        if any(words in str(error) for words in _CONTROLLER_TROUBLE):
            raise
        raise InputError(f"Slurm refused {script}. Check the options.\n{error}") from error
    # A site's wrapper around sbatch may print more than the id.
    if ids := re.findall(r"^(?:Submitted batch job )?(\d+)(?:;.*)?$", answer, re.MULTILINE):
        return str(ids[-1])
    if queued := poll([job.folder]).get(job.folder):
        return queued.id
    raise SlurmError(f"sbatch named no job, and the queue has none for {script}. {answer}".strip())


def poll(folders: Iterable[Path]) -> dict[Path, QueuedJob]:
    """The jobs of these job folders that have not ended, in one query for each submitter."""
    by_name = {job_name(folder): folder for folder in folders}
    users = {os.getuid(), *map(_submitter, by_name.values())}
    return {by_name[n]: job for user in users for n, job in queued_jobs(by_name, user).items()}


def _submitter(folder: Path) -> int:
    """Who submitted the folder's job: in a shared folder it may be a colleague."""
    try:
        return pwd.getpwuid((folder / "job.json").stat().st_uid).pw_uid
    except (OSError, KeyError):
        return os.getuid()


def cancel(folders: Iterable[Path]) -> list[str]:
    """Cancel these job folders' jobs, and return their ids. Runs save first, and stay stopped."""
    ids = [queued.id for queued in poll(folders).values()]
    cancel_jobs(ids)
    return ids


def considered_job(folder: Path) -> QueuedJob | None:
    """A folder's job, once the scheduler has had a few seconds to say why it waits."""
    for pause in _SCHEDULER_PAUSES:
        time.sleep(pause)
        queued = poll([folder]).get(folder)
        if queued is None or (queued.state, queued.reason) != ("PENDING", "None"):
            break
    return queued


def _settled_job(folder: Path) -> QueuedJob | None:
    """Wait out a job that is being ended: only then does it show whether it comes back."""
    for pause in _COMPLETING_PAUSES:
        time.sleep(pause)
        queued = poll([folder]).get(folder)
        if queued is None or queued.state != "COMPLETING":
            return queued
    raise SlurmError(f"The last job of {folder.parent} is still completing. Try again later.")


def _require_same_work(job: Job, queued: QueuedJob) -> None:
    earlier = Job.load(job.folder)
    if any(getattr(earlier, key) != getattr(job, key) for key in ("arguments", "files", "shards")):
        raise InputError(
            f"Job {queued.id} is {queued.state.lower()} for {job.folder.parent} with another "
            f"recipe or other arguments. Choose another folder, or first run: scancel {queued.id}"
        )
