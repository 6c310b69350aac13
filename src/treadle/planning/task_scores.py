"""The benchmark scores of a run's saved checkpoints.

Whoever scores writes only `evals/step-N.json`. The training process, which alone may write
`metrics.jsonl`, then copies the scores onto that step's line.
"""

from typing import Any

from treadle.console import note
from treadle.errors import InputError
from treadle.files import write_json
from treadle.recipe.schema import Recipe
from treadle.reports.scores import SCORES_FORMAT, read_scores, read_task_scores, scored_steps
from treadle.run_folder import RunFolder
from treadle.text.tokenizer import Tokenizer


def check_tasks(recipe: Recipe, tokenizer: Tokenizer | None = None) -> None:
    """Read and cache every task's examples, so that a typo does not surface hours into the run."""
    if recipe.eval.tasks:
        from treadle.evals.tasks import LossTask, open_tasks

        for task in open_tasks(recipe.eval.tasks).values():
            if isinstance(task, LossTask) and tokenizer is not None:
                task.open(recipe.data, tokenizer, recipe.model.vocab_size)
    elif recipe.eval.tasks_every is not None or recipe.eval.separate:
        raise InputError("eval.tasks_every and eval.separate need at least one of eval.tasks.")


def score_step(
    folder: RunFolder, step: int, device: str = "auto", precision: str = "auto"
) -> dict[str, Any]:
    """Score one of a run's checkpoints on the run's tasks, and write `evals/step-N.json`."""
    from treadle.evals.evaluate import evaluate

    if (path := folder.scores(step)).exists():
        note(f"Step {step} is already scored. Delete {path} to score it again.")
        return read_task_scores(folder, step)
    recipe = Recipe.load(folder.recipe)
    if not recipe.eval.tasks:
        raise InputError(f"{folder.recipe} has no eval.tasks. Name tasks with --task instead.")
    if step not in (kept := folder.checkpoint_steps()):
        raise InputError(f"{folder.path} has no checkpoint of step {step}; it has {kept}.")
    scores = evaluate(
        folder.checkpoint(step),
        recipe.eval.tasks,
        device=recipe.train.device if device == "auto" else device,
        precision=recipe.train.precision if precision == "auto" else precision,
    )
    path.parent.mkdir(exist_ok=True)
    write_json(path, {"format_version": SCORES_FORMAT, "step": step, **scores})
    return scores


def join_scores(folder: RunFolder) -> list[dict[str, Any]]:
    """Copy scores onto their steps' lines of `metrics.jsonl`, and return those that were new.

    The caller holds the folder's lock.
    """
    records = {record["step"]: record for record in folder.read_metrics()}
    joined = []
    for step in scored_steps(folder):
        scores = read_scores(folder, step)
        if step in records and not scores.items() <= records[step].items():
            records[step] |= scores
            joined.append({"step": step, **scores})
    if joined:
        folder.write_metrics(records.values())
    return joined
