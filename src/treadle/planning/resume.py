"""Where a run starts from, given what its folder holds. Nothing here imports torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from treadle.checkpoint.reader import StoredCheckpoint, is_checkpoint, open_checkpoint
from treadle.errors import CheckpointError, InputError
from treadle.formats.frozen_base import find_frozen_base
from treadle.planning.changes import Changes, compare
from treadle.planning.preflight import ResolvedRun
from treadle.recipe.schema import Recipe
from treadle.run_folder import Result, RunFolder

_ELSEWHERE = "Undo the change, or choose another folder with --out."
_BRANCH = (
    "For another batch size or sequence length from here on, add a stage with from_step. "
    "To go on from a checkpoint under other settings, train into a new folder with "
    "model.from=CHECKPOINT and model.carry."
)


@dataclass(frozen=True)
class Start:
    checkpoint: Path | None = None
    step: int = 0
    notes: list[str] = field(default_factory=list)
    damaged: Mapping[Path, str] = field(default_factory=dict)
    supersedes: Path | None = None
    """The last checkpoint of a shorter run in this folder, which is being extended."""


def check_folder(
    prepared: ResolvedRun, out: Path, continue_from: Path | None = None
) -> Result | None:
    """Raise what `train` would raise about its folder. Give the result if the run has ended."""
    start = find_start(prepared, RunFolder(out), continue_from, {})
    return start if isinstance(start, Result) else None


def find_start(
    prepared: ResolvedRun,
    folder: RunFolder,
    continue_from: Path | None,
    damaged: Mapping[Path, str],
) -> Start | Result:
    """Changes nothing. `damaged` holds the checkpoints whose checksums have failed, and why."""
    folder.require_usable()
    result = folder.read_result()
    has_ended = result is not None and result.status in ("finished", "diverged")
    is_whole = result is not None and (result.status == "diverged" or folder.model.is_dir())
    is_same = result is not None and result.identity == prepared.identity
    if result and has_ended and is_same and (is_whole or not folder.checkpoint_steps()):
        return result
    damaged = dict(damaged)
    own = _readable([folder.checkpoint(step) for step in folder.checkpoint_steps()], damaged)
    if own:
        start = _resume(prepared, folder, own, damaged, result if has_ended else None)
        # The first edition's hash also changes when the base model moves.
        if result and has_ended and is_whole and not start.notes:
            return result
        return _with_base_at_hand(start, prepared)
    if has_ended:
        difference = _difference(prepared, folder)
        raise InputError(f"{folder.path} holds a run that has ended; {difference}. {_ELSEWHERE}")
    if continue_from is None:
        return Start()
    others = _readable(_checkpoints_at(continue_from), damaged)
    changes = compare(others[-1], prepared)
    chosen = _latest_usable(others, changes, f"{continue_from} cannot be continued")
    return _with_base_at_hand(Start(chosen.path, chosen.step, changes.described), prepared)


def _with_base_at_hand(start: Start, prepared: ResolvedRun) -> Start:
    if start.checkpoint and (checkpoint := open_checkpoint(start.checkpoint)).manifest.base:
        find_frozen_base(checkpoint, prepared.recipe)
    return start


def _resume(
    prepared: ResolvedRun,
    folder: RunFolder,
    checkpoints: list[StoredCheckpoint],
    damaged: Mapping[Path, str],
    ended: Result | None,
) -> Start:
    newest = checkpoints[-1]
    changes = compare(newest, prepared)
    problem = f"{folder.path} holds another run"
    is_longer = prepared.steps > newest.manifest.steps
    if ended and changes.described and not (is_longer and ended.status == "finished"):
        raise InputError(f"{problem}, which has {ended.status}: {_listed(changes)}. {_ELSEWHERE}")
    # Only an extension goes back behind work that was done, and it keeps that work.
    chosen = _latest_usable(checkpoints if is_longer else [newest], changes, problem)
    supersedes = is_longer and (chosen is not newest or folder.model.exists())
    return Start(
        chosen.path, chosen.step, changes.described, damaged, newest.path if supersedes else None
    )


def _latest_usable(
    checkpoints: list[StoredCheckpoint], changes: Changes, problem: str
) -> StoredCheckpoint:
    if changes.unsafe:
        raise InputError(f"{problem}: {'; '.join(changes.unsafe)}. {_ELSEWHERE} {_BRANCH}")
    usable = [checkpoint for checkpoint in checkpoints if checkpoint.step <= changes.same_until]
    if not usable:
        raise InputError(
            f"{problem}: {_listed(changes)}. So {changes.first_difference}, and going on would "
            f"not equal a fresh run. {_ELSEWHERE} {_BRANCH}"
        )
    return usable[-1]


def _listed(changes: Changes) -> str:
    return "; ".join(changes.described)


def _difference(prepared: ResolvedRun, folder: RunFolder) -> str:
    old = Recipe.load(folder.recipe).identity() if folder.recipe.exists() else {}
    changed = [key for key, value in prepared.recipe.identity().items() if old.get(key) != value]
    return f"{', '.join(changed[:5]) or 'the data'} has changed"


def _checkpoints_at(path: Path) -> list[Path]:
    if is_checkpoint(path):
        return [path]
    run = RunFolder(path)
    if not run.checkpoint_steps():
        raise InputError(f"{path} is neither a checkpoint nor a run that has one.")
    return [run.checkpoint(step) for step in run.checkpoint_steps()]


def _readable(paths: list[Path], damaged: dict[Path, str]) -> list[StoredCheckpoint]:
    checkpoints = []
    for path in paths:
        try:
            if path not in damaged:
                checkpoints.append(open_checkpoint(path))
        except CheckpointError as error:
            damaged[path] = str(error)
    if paths and not checkpoints:
        raise CheckpointError(
            f"{' '.join(damaged.values())} There is no earlier one. Restore it from a copy, or "
            "delete it to train from the start."
        )
    return checkpoints
