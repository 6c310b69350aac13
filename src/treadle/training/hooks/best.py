"""Keeping the ranking of the best steps whole, and on one set of rows, when a run goes on."""

import os
import shutil

from treadle.checkpoint.reader import StoredCheckpoint
from treadle.console import warn
from treadle.files import atomic_folder
from treadle.planning.preflight import ResolvedRun
from treadle.run_folder import RunFolder


def validated_on_other_rows(checkpoint: StoredCheckpoint, prepared: ResolvedRun) -> bool:
    """Whether the losses up to `checkpoint` do not compare with those to come."""
    before, now = (
        {name: value for name, value in prints.items() if name.startswith("the validation data")}
        for prints in (checkpoint.manifest.fingerprints, prepared.fingerprints)
    )
    rows = sum(map(len, prepared.corpus.validation.values()))
    counts = {min(rows, recipe.eval.max_rows) for recipe in (checkpoint.recipe, prepared.recipe)}
    is_ranked_otherwise = checkpoint.recipe.eval.best_by != prepared.recipe.eval.best_by
    return bool(before) and (before != now or len(counts) > 1 or is_ranked_otherwise)


def bring_best(start: StoredCheckpoint, folder: RunFolder) -> None:
    """Give a run the best checkpoints up to `start`, which may be those of another run."""
    best = [step for _, step in start.manifest.state.best]
    # `start` comes first, so that after a kill the run does not go on from an older step.
    for step in (start.step, *best):
        source = start.path if step == start.step else start.path.with_name(f"step-{step}")
        if source.exists() and not folder.checkpoint(step).exists():
            with atomic_folder(folder.checkpoint(step)) as scratch:
                shutil.copytree(source, scratch, copy_function=_link_or_copy, dirs_exist_ok=True)
    if best and not folder.checkpoint(best[0]).exists():
        warn(f"the checkpoint of step {best[0]}, the best so far, is gone, and cannot be chosen.")


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # Another file system, or another user's file.
        shutil.copyfile(source, target)
