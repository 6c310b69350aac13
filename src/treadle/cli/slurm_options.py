"""The flags of every command that can go to Slurm, and what such a command prints."""

import re
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from typing import Annotated

from cyclopts import Parameter

from treadle.cli.output import show
from treadle.console import warn
from treadle.errors import InputError
from treadle.launch.slurm.client import SlurmError
from treadle.launch.slurm.job import Job
from treadle.launch.slurm.options import SlurmOptions
from treadle.launch.slurm.script import render_script
from treadle.launch.slurm.submission import considered_job, submit


@Parameter(name="*", group="Slurm", negative="")
@dataclass(frozen=True, kw_only=True)
class SlurmFlags:
    slurm: bool = False
    """Submit to Slurm instead of running here."""
    partition: str | None = None
    """The partition."""
    account: str | None = None
    """The account to charge."""
    nodes: int | None = None
    """Nodes for each job. Default: 1."""
    gpus: int | None = None
    """GPUs on each node."""
    cpus: int | None = None
    """CPU cores for each process."""
    time: str | None = None
    """The time limit of one attempt: 4h, 90m or 3:30:00."""
    grace: int | None = None
    """Save this many seconds before the limit. Default: 300, or a quarter of a short limit."""
    sbatch: Annotated[
        tuple[str, ...], Parameter(allow_leading_hyphen=True, show_default=False)
    ] = ()
    """Any other option of sbatch, as in --sbatch=--mem=64G. May be repeated."""
    dry_run: bool = False
    """Check everything and print the sbatch script, but submit nothing. Without --slurm,
    `finetune` plans the run for this machine."""

    def trial_options(self, nproc: int | None) -> SlurmOptions | None:
        """For a command of many runs, whose `--dry-run` needs no `--slurm`."""
        if nproc is not None and not self.slurm:
            raise InputError("--nproc needs --slurm. Here, each run is one of --jobs processes.")
        if options := replace(self, dry_run=False).options(nproc):
            options.warn_of_cpu_training()
        return options

    def options(self, nproc: int | None = None) -> SlurmOptions | None:
        """None without `--slurm`, in which case the other flags are refused."""
        if not self.slurm:
            for flag in fields(self):
                if getattr(self, flag.name) != flag.default:
                    raise InputError(f"--{flag.name.replace('_', '-')} needs --slurm.")
            return None
        if re.fullmatch(r"\d+:\d+", self.time or ""):
            given = self.time
            warn(f"to Slurm, --time {given} is minutes and seconds. For hours, write {given}:00.")
        return SlurmOptions(
            partition=self.partition,
            account=self.account,
            nodes=1 if self.nodes is None else self.nodes,
            gpus=self.gpus,
            nproc=nproc,
            cpus=self.cpus,
            time=self.time,
            grace=self.grace,
            extra=self.sbatch,
        )


NO_SLURM = SlurmFlags()
TrialNprocFlag = Annotated[
    int | None,
    Parameter(group="Slurm", help="A run's processes on each node, where --gpus does not say."),
]


def submit_and_show(job: Job, *, dry_run: bool, as_json: bool) -> None:
    if dry_run:
        script = render_script(job)
        show({"script": script}, script.rstrip(), as_json=as_json)
        return
    sent = submit(job)
    with suppress(SlurmError):  # The job is in the queue, whether or not this is answered.
        if (queued := considered_job(job.folder)) and queued.obstacle:
            warn(queued.obstacle)
    headline = (
        f"Submitted job {sent.job_id}."
        if sent.is_new
        else f"Job {sent.job_id} is already {sent.state.lower()}; nothing was submitted."
    )
    show(asdict(sent), f"{headline}\nScript: {sent.script}\nLog: {sent.log}", as_json=as_json)
