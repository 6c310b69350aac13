"""A treadle command as a Slurm job."""

import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from treadle.files import read_manifest, write_json
from treadle.launch.slurm.options import SlurmOptions

JOB_FORMAT = 1
JOB_VARIABLE = "TREADLE_JOB"
"""Inside a job of ours, the job's folder."""


@dataclass(frozen=True)
class Job:
    folder: Path
    """Holds the script and the log. The queue never has two jobs of one folder."""
    arguments: tuple[str, ...]
    """What follows `treadle`. Paths must be absolute."""
    options: SlurmOptions
    files: Mapping[str, str] = field(default_factory=dict)
    """Texts by name, which are written into `folder` as the job is submitted."""
    code: Path | None = None
    """From `freeze_code`, for jobs that share a copy. Default: a copy in `folder`."""
    shards: int | None = None
    """Make an array of this many jobs, each with `--shard I/N` after its arguments."""
    run: Path | None = None
    """The folder that the job trains, whose result and checkpoints decide about requeueing."""
    stop_at: int | None = None
    """The step at which that run is meant to stop."""
    memory_gib: int | None = None
    """Our estimate for each node, which the job asks for unless the user has given a figure."""

    def save(self) -> None:
        write_json(self.folder / "job.json", {"format_version": JOB_FORMAT, **asdict(self)})

    @classmethod
    def load(cls, folder: Path) -> Self:
        stored = read_manifest(folder / "job.json", JOB_FORMAT)
        return cls(
            folder,
            tuple(stored["arguments"]),
            SlurmOptions(**stored["options"] | {"extra": tuple(stored["options"]["extra"])}),
            files=stored["files"],
            code=stored["code"] and Path(stored["code"]),
            shards=stored["shards"],
            run=stored["run"] and Path(stored["run"]),
            stop_at=stored["stop_at"],
            memory_gib=stored.get("memory_gib"),
        )


def job_folder(out: Path) -> Path:
    """The folder of the job that produces `out`."""
    return out.resolve() / "slurm"


def job_name(folder: Path) -> str:
    """A name that only this folder's job has.

    The queue itself is thus the record of what was submitted, and no crash can separate the two.
    """
    path = folder.resolve()
    label = re.sub(r"[^\w.]+", "-", (path.parent if path.name == "slurm" else path).name)
    return f"{label[:40].strip('-')}-{hashlib.sha256(os.fsencode(path)).hexdigest()[:10]}"
