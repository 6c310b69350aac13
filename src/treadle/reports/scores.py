"""A run's benchmark scores, as keys of its metrics."""

import re
from typing import Any

from treadle.files import read_manifest
from treadle.run_folder import RunFolder

SCORES_FORMAT = 1
SCORE_PREFIX = "eval/"


def scored_steps(folder: RunFolder) -> list[int]:
    names = (re.fullmatch(r"step-(\d+)\.json", p.name) for p in folder.scores(0).parent.glob("*"))
    return sorted(int(name[1]) for name in names if name)


def read_task_scores(folder: RunFolder, step: int) -> dict[str, dict[str, Any]]:
    """One step's scores, by task and metric."""
    stored = read_manifest(folder.scores(step), SCORES_FORMAT)
    return {task: metrics for task, metrics in stored.items() if isinstance(metrics, dict)}


def read_scores(folder: RunFolder, step: int) -> dict[str, Any]:
    """One step's scores, under keys such as `eval/hellaswag/acc`."""
    return {
        f"{SCORE_PREFIX}{task}/{metric}": value
        for task, metrics in read_task_scores(folder, step).items()
        for metric, value in metrics.items()
        if not isinstance(value, str)
    }


def is_score(key: str) -> bool:
    """Whether a key is a score, and not a count or a standard error that comes with one."""
    return key.rpartition("/")[2] not in ("count", "tokens") and not key.endswith("_stderr")


def metrics_with_scores(folder: RunFolder) -> list[dict[str, Any]]:
    """The lines of `metrics.jsonl`, with the scores that arrived after training ended too."""
    records = {record["step"]: record for record in folder.read_metrics()}
    for step in scored_steps(folder):
        records.setdefault(step, {"step": step}).update(read_scores(folder, step))
    return [records[step] for step in sorted(records)]
