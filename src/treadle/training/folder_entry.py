"""Bringing a run's folder to the state from which this attempt starts."""

import shutil
from pathlib import Path

from treadle.checkpoint.reader import StoredCheckpoint, open_checkpoint
from treadle.console import note, warn
from treadle.files import PARTIAL_FILES, atomic_file, remove_folder, remove_tree
from treadle.ownership import output_folder, remove_output, set_aside
from treadle.planning.preflight import ResolvedRun
from treadle.planning.resume import Start
from treadle.reports.scores import scored_steps
from treadle.run_folder import RunFolder


def enter_folder(prepared: ResolvedRun, folder: RunFolder, start: Start) -> None:
    """Make the folder say what held at `start`. A kill at any point leaves it resumable."""
    for path, reason in start.damaged.items():
        aside = path.with_name(f"damaged-{path.name}")
        remove_folder(aside)
        path.rename(aside)
        warn(f"{reason} It is now {aside.name}, and step {start.step} is used.")
    if start.supersedes:
        _keep_shorter_run(folder, open_checkpoint(start.supersedes), start.step)
    leftovers = list(folder.path.glob(PARTIAL_FILES))
    if not prepared.recipe.eval.separate:  # Otherwise a scorer may be writing there now.
        leftovers += folder.scores(start.step).parent.glob(PARTIAL_FILES)
    for outdated in (folder.result, *leftovers):
        outdated.unlink(missing_ok=True)
    remove_output(folder.report)
    if folder.recipe.exists() and not folder.has_saved_recipe():
        set_aside(as_given := folder.path / "recipe-as-given.yaml")
        folder.recipe.rename(as_given)
    folder.save_recipe(prepared.recipe.to_yaml())
    if start.checkpoint is None or not folder.tokenizer.exists():
        with output_folder(folder.tokenizer) as scratch:
            prepared.tokenizer.save(scratch)
    for leftover in folder.checkpoints.glob(".step-*"):
        remove_tree(leftover)
    history = RunFolder(start.checkpoint.parents[1]).read_metrics() if start.checkpoint else []
    folder.write_metrics([record for record in history if record["step"] <= start.step])
    if start.checkpoint:
        note(f"Continuing from {start.checkpoint}.")
    for change in start.notes:
        note(f"Changed: {change}.")


def _keep_shorter_run(folder: RunFolder, last: StoredCheckpoint, branch_step: int) -> None:
    kept = RunFolder(folder.path / "earlier" / f"steps-{last.manifest.steps}")
    kept.checkpoints.mkdir(parents=True, exist_ok=True)
    for source, copy in ((last.path / "recipe.yaml", kept.recipe), (folder.metrics, kept.metrics)):
        if source.exists() and not copy.exists():
            with atomic_file(copy) as scratch:
                shutil.copyfile(source, scratch)
    moved = [folder.result, *folder.final_outputs]
    moved += [folder.scores(step) for step in scored_steps(folder) if step > branch_step]
    moved += filter(Path.exists, map(folder.rollouts, range(branch_step + 1, last.step + 1)))
    # `model/` and the newest checkpoint say that this work is still to do, so they go late.
    moved += [folder.checkpoint(step) for step in folder.checkpoint_steps() if step > branch_step]
    for path in moved:
        if path.exists():
            target = kept.path / path.relative_to(folder.path)
            target.parent.mkdir(exist_ok=True)
            set_aside(target)
            path.rename(target)
    note(f"The shorter run's results are now in {kept.path}.")
