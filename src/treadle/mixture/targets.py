"""The targets as the proxies' benchmarks: one part steers the search, the other judges it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from treadle.data.corpus import open_held_out
from treadle.data.rows import Ids
from treadle.errors import InputError
from treadle.evals.tasks import LOSS, ExampleTask, LossTask, chosen, open_task
from treadle.mixture.definition import TEXT_METRICS, Target
from treadle.mixture.weights import Array, normalise
from treadle.recipe.data import Data
from treadle.recipe.housekeeping import Task
from treadle.reports.scores import is_score
from treadle.text.tokenizer import Tokenizer

_USUAL_METRICS = ("acc_norm", "acc", "exact_match", "loss", "nll")
_LESS_IS_BETTER = (*TEXT_METRICS, "nll")
_ACCURACIES = ("acc", "exact_match", "contains", "f1")


def target_task(name: str, target: Target, seq_len: int, *, for_verdict: bool) -> Task:
    task = target.task or Task(name=LOSS, label=name, path=target.text)
    changes: dict[str, Any] = {"label": name}
    if task.name == LOSS:
        # Other rows would cut the text elsewhere, and mix the halves.
        changes["seq_len"] = task.seq_len or seq_len
    if target.verdict is None:
        changes["half"] = "second" if for_verdict else "first"
    elif for_verdict:
        changes |= dict.fromkeys(("hub", "config", "split", "revision"), None)
        changes["path"] = target.verdict
    return task.model_copy(update=changes)


def task_tokens(task: Task, data: Data, tokenizer: Tokenizer) -> list[Ids]:
    """The text of each row or example that the task scores."""
    opened = open_task(task)
    if isinstance(opened, LossTask):
        rows = data.model_copy(update={"seq_len": task.seq_len})
        source = open_held_out(opened.source, rows, tokenizer)
        return [source.row(number).tokens for number in chosen(task, len(source))]
    if isinstance(opened, ExampleTask):
        examples = (opened.examples[number] for number in opened.numbers)
        texts = [f"{example.prompt} {example.answer}" for example in examples]
    else:
        texts = [
            str(part.doc_to_text(part.eval_docs[number]))
            for part in opened.parts.values()
            for number in chosen(task, len(part.eval_docs))
        ]
    return [np.array(ids, dtype=np.int64) for ids in tokenizer.encode_batch(texts)]


def importance(targets: Mapping[str, Target]) -> Array:
    return normalise(np.array([target.weight for target in targets.values()]))


def costs(targets: Mapping[str, Target], scores: Mapping[str, Mapping[str, Any]]) -> list[float]:
    """A run's score on each target, such that less is better: a loss, or 1 less an accuracy."""
    values = []
    for name, target in targets.items():
        reported = {k: v for k, v in scores[name].items() if is_score(k) and _is_known(k)}
        metric = target.metric or next((m for m in _USUAL_METRICS if m in reported), None)
        if metric is None or metric not in reported:
            raise InputError(
                f"targets.{name}.metric: choose one of {', '.join(reported) or 'another task'}. "
                "The proxies that have finished will be kept."
            )
        value = np.nan if reported[metric] is None else float(reported[metric])
        values.append(value if _holds(metric, _LESS_IS_BETTER) else 1 - value)
    return values


def _is_known(metric: str) -> bool:
    return _holds(metric, _LESS_IS_BETTER + _ACCURACIES)


def _holds(metric: str, kinds: tuple[str, ...]) -> bool:
    return any(kind in metric for kind in kinds)
