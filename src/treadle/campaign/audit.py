"""`campaign audit`: checks the files against the receipts, and the rankings against the files."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.campaign.grid.progress import Progress
from treadle.campaign.grid.stored_grid import StoredGrid
from treadle.campaign.report.summary import ranking_record
from treadle.campaign.trials.folder import CampaignFolder, Receipt, read_record
from treadle.errors import InputError
from treadle.files import file_sha256, json_sha256, seal

_READERS = 8


@dataclass(frozen=True)
class Audit:
    runs: int
    files: int
    bytes: int
    continuations: int
    deletions: int
    rankings: int
    """Rows that were recomputed."""
    code_versions: int
    problems: list[str]
    """Each names its file."""


def audit_campaign(folder: CampaignFolder) -> Audit:
    problems: list[str] = []
    stored_rankings = read_record(folder.rankings)["rankings"] if folder.rankings.exists() else []
    receipts = {}
    for name in folder.receipted():
        try:
            stored = read_record(folder.receipt(name))
            if seal(stored) != stored:
                raise InputError(f"{folder.receipt(name)} fails its own checksum.")
            receipts[name] = folder.read_receipt(name)
        except InputError as error:
            problems.append(str(error))

    files = _kept_files(folder, receipts)
    with ThreadPoolExecutor(_READERS) as readers:
        faults = dict(zip(files, readers.map(_fault, files, files.values()), strict=True))
    files = _kept_files(folder, receipts)  # A driver may have deleted some meanwhile.
    problems += [f"{path} {faults[path]}." for path in files if faults[path]]
    for receipt in receipts.values():
        problems += _link_problems(folder, receipt, receipts)
    if grid := StoredGrid.load(folder):
        problems += _data_problems(folder, grid, receipts)
        problems += _ranking_problems(folder, grid, receipts, stored_rankings)
    return Audit(
        runs=len(receipts),
        files=len(files),
        bytes=sum(facts["bytes"] for facts in files.values()),
        continuations=sum(receipt.parent is not None for receipt in receipts.values()),
        deletions=sum(map(len, folder.read_deletions().values())),
        rankings=len(stored_rankings),
        code_versions=len({receipt.identity["code"] for receipt in receipts.values()}),
        problems=problems,
    )


def _kept_files(folder: CampaignFolder, receipts: dict[str, Receipt]) -> dict[Path, dict[str, Any]]:
    deleted = folder.read_deletions()
    files: dict[Path, dict[str, Any]] = {}
    for name, receipt in receipts.items():
        gone = {path for step in deleted[name] for path in receipt.checkpoint_files(step)}
        root = folder.run(name).path
        files |= {root / path: facts for path, facts in receipt.files.items() if path not in gone}
    return files


def _fault(path: Path, facts: dict[str, Any]) -> str | None:
    try:
        return None if file_sha256(path) == facts["sha256"] else "differs from its receipt"
    except FileNotFoundError:
        return "is missing, and no deletion was logged"
    except OSError as error:
        return f"cannot be read: {error.strerror}"


def _link_problems(
    folder: CampaignFolder, receipt: Receipt, receipts: dict[str, Receipt]
) -> Iterator[str]:
    if (link := receipt.parent) is None:
        return
    parent, path = receipts.get(link["run"]), folder.receipt(receipt.name)
    if parent is None:
        yield f"{path} continues {link['run']}, which has no sound receipt."
    elif json_sha256(parent.checkpoint_files(link["step"])) != link["sha256"]:
        yield f"{path} continues another checkpoint than step {link['step']} of {parent.name}."


def _data_problems(
    folder: CampaignFolder, grid: StoredGrid, receipts: dict[str, Receipt]
) -> Iterator[str]:
    firsts: dict[int, Receipt] = {}
    for point, receipt in grid.ended(receipts):
        first = firsts.setdefault(point.setting, receipt)
        if receipt.identity["data"] != first.identity["data"]:
            yield f"{folder.receipt(receipt.name)} was trained on other data than {first.name}."


def _ranking_problems(
    folder: CampaignFolder,
    grid: StoredGrid,
    receipts: dict[str, Receipt],
    stored: list[dict[str, Any]],
) -> Iterator[str]:
    """Rank again, from each run's own results, the runs that the driver ranked."""
    space = grid.space
    ranked = {
        (row["horizon"], json_sha256(row["settings"]), seed)
        for row in stored
        for seed in row["seeds"]
    }
    progress = Progress(space)
    for name, point in grid.points.items():
        key = (
            space.horizons[point.horizon],
            json_sha256(space.settings[point.setting]),
            point.seed,
        )
        if key not in ranked:
            continue
        try:
            result = folder.run(name).read_result()
            cost = space.metric.cost_of(folder.run(name), result) if result else None
        except (InputError, TypeError):
            cost = None
        if cost is None or name not in receipts:
            yield f"{folder.rankings} ranks {name}, which has no sound receipt and result."
            return
        progress.add(point, cost, receipts[name].tokens_trained, set())
    recomputed = ranking_record(progress)
    if recomputed != stored:
        rows = (row for row, again in zip(stored, recomputed, strict=False) if row != again)
        horizon = next(rows, stored[-1])["horizon"]
        yield f"{folder.rankings}: at horizon {horizon}, the runs' results give another ranking."
