"""The files of a campaign. Each has one writer, and is replaced whole or only appended to."""

import json
import math
import os
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, Self

from treadle.campaign.grid.metric import VAL_LOSS, Metric
from treadle.errors import InputError
from treadle.files import read_manifest, seal, to_json, write_json
from treadle.launch.slurm.job import job_folder
from treadle.run_folder import CAMPAIGN_MANIFEST, RunFolder
from treadle.sections.marks import EDITION

FORMAT = 1


def read_record(path: Path) -> dict[str, Any]:
    record = read_manifest(path, FORMAT)
    del record["format_version"]
    return record


def write_record(path: Path, record: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_json(path, {"format_version": FORMAT, **record})


@dataclass(frozen=True)
class Branch:
    """The checkpoint of another run of the campaign that a run continues."""

    run: str
    step: int


@dataclass(frozen=True)
class Receipt:
    """What a run that has ended for good was made from, and what it left."""

    name: str
    status: Literal["finished", "diverged"]
    val_loss: float | None
    steps: int
    tokens: int
    """Less those that `model.carry.step` takes over from outside the campaign."""
    tokens_trained: int
    """Less those that it took over from `parent`."""
    train_seconds: float
    """Spent on `tokens_trained`."""
    identity: dict[str, str]
    """Hashes of the `recipe`, the `data` and the `code`."""
    parent: dict[str, Any] | None
    """The `run` and `step` that it continued, and the `sha256` of that checkpoint's files."""
    checkpoint_steps: list[int]
    files: dict[str, dict[str, Any]]
    """`sha256` and `bytes`, by path within the run folder."""

    def checkpoint_files(self, step: int) -> dict[str, dict[str, Any]]:
        prefix = f"checkpoints/step-{step}/"
        return {path: facts for path, facts in self.files.items() if path.startswith(prefix)}


@dataclass(frozen=True)
class CampaignFolder:
    path: Path

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        """A folder in which a campaign has been started."""
        folder = cls(Path(path).expanduser().absolute())
        if not folder.manifest.is_file():
            raise InputError(f"{path} holds no campaign. Name the --out folder of `campaign run`.")
        return folder

    @property
    def manifest(self) -> Path:
        """The file that marks the folder as a campaign's, and gives its format."""
        return self.path / CAMPAIGN_MANIFEST

    def edition(self) -> int:
        """The edition of the defaults that it started with. The first edition recorded none."""
        if not self.manifest.is_file():
            return EDITION
        return int(read_record(self.manifest).get("defaults", 1))

    @property
    def grid(self) -> Path:
        """The space, the policy and the runs' names. A plain list of trials has none."""
        return self.path / "grid.json"

    @property
    def rankings(self) -> Path:
        return self.path / "rankings.json"

    @property
    def deletions(self) -> Path:
        return self.path / "deletions.jsonl"

    @property
    def cancelled(self) -> Path:
        """A marker that exists from `cancel` until the next `run`."""
        return self.path / "cancelled"

    @property
    def unfinished(self) -> Path:
        """A marker that exists from a trial's start until a driver has nothing left to do."""
        return self.path / "unfinished"

    def run(self, name: str) -> RunFolder:
        return RunFolder(self.path / "runs" / name)

    def job(self, name: str) -> Path:
        """The folder of a run's request, attempts and logs."""
        return self.path / "jobs" / name

    def slurm_job(self, name: str) -> Path:
        return job_folder(self.job(name))

    def request(self, name: str) -> Path:
        return self.job(name) / "request.json"

    def attempts(self, name: str) -> Path:
        return self.job(name) / "attempts.json"

    def outcome(self, name: str, attempt: int) -> Path:
        """The worker's last word on an attempt."""
        return self.job(name) / f"attempt-{attempt}.json"

    def log(self, name: str, attempt: int) -> Path:
        return self.job(name) / f"attempt-{attempt}.log"

    def receipt(self, name: str) -> Path:
        return self.path / "receipts" / f"{name}.json"

    def refresh(self, name: str) -> None:
        """See what another host has written of a trial.

        NFS remembers for up to a minute that a name was missing, unless its folder is opened.
        """
        run = self.run(name)
        folders = (self.path, self.receipt(name).parent, self.job(name), run.path.parent, run.path)
        for folder in (*folders, run.checkpoints, run.scores(0).parent):
            with suppress(FileNotFoundError, NotADirectoryError):
                os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))

    def requested(self) -> list[str]:
        return sorted(path.name for path in self.path.glob("jobs/[!.]*"))

    def receipted(self) -> list[str]:
        return sorted(path.stem for path in self.path.glob("receipts/[!.]*.json"))

    def read_receipt(self, name: str) -> Receipt:
        try:
            stored = read_record(self.receipt(name))
            stored.pop("sha256", None)
            return Receipt(**stored)
        except TypeError as error:
            raise InputError(f"{self.receipt(name)} is not a receipt: {error}.") from error

    def read_receipts(self) -> dict[str, Receipt]:
        return {name: self.read_receipt(name) for name in self.receipted()}

    def cost(self, receipt: Receipt, metric: Metric) -> float:
        """What a run is ranked by."""
        if receipt.status == "diverged":
            return math.inf
        if metric.name == VAL_LOSS:
            return metric.cost(receipt.val_loss)
        run = self.run(receipt.name)
        if (result := run.read_result()) is None:
            raise InputError(f"{run.result} is missing, and holds the run's {metric.name}.")
        return metric.cost_of(run, result)

    def write_receipt(self, receipt: Receipt) -> None:
        write_record(self.receipt(receipt.name), seal(asdict(receipt)))

    def log_deletion(self, receipt: Receipt, step: int, reason: str) -> None:
        entry = {
            "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
            "run": receipt.name,
            "step": step,
            "bytes": sum(facts["bytes"] for facts in receipt.checkpoint_files(step).values()),
            "reason": reason,
        }
        with self.deletions.open("a+b") as log:
            log.seek(max(0, log.tell() - 1))
            if log.read(1) not in (b"", b"\n"):  # The last line was cut short.
                log.write(b"\n")
            log.write(to_json(entry).encode() + b"\n")
            log.flush()
            os.fsync(log.fileno())

    def read_deletions(self) -> defaultdict[str, set[int]]:
        """The steps of the deleted checkpoints, by run."""
        deleted: defaultdict[str, set[int]] = defaultdict(set)
        if not self.deletions.exists():
            return deleted
        for line in self.deletions.read_bytes().splitlines():
            with suppress(ValueError, KeyError, TypeError):  # Cut short, so not carried out.
                entry = json.loads(line)
                deleted[entry["run"]].add(entry["step"])
        return deleted
