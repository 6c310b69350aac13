"""Scoring a model on held-out text and benchmarks."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.errors import InputError
from treadle.evals.metrics import Scores
from treadle.evals.tasks import BENCHMARKS, LOSS, ExampleTask, LossTask, OpenTask, open_tasks, takes
from treadle.files import to_json
from treadle.ownership import require_replaceable, write_output
from treadle.recipe.housekeeping import Task
from treadle.recipe.validation import validate
from treadle.reports.tables import write_csv
from treadle.tables.cells import cell_text

if TYPE_CHECKING:
    from treadle.evals.scorer import Scorer
    from treadle.inference.loading import LoadedModel

TaskLike = str | Task | Mapping[str, Any]


def evaluate(
    model: "str | os.PathLike[str] | LoadedModel",
    tasks: str | Sequence[TaskLike],
    *,
    limit: int | None = None,
    shots: int | None = None,
    seq_len: int | None = None,
    document_masking: bool | None = None,
    chat: bool | None = None,
    max_tokens: int | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    device: str = "auto",
    precision: str = "auto",
    revision: str | None = None,
    batch_tokens: int | None = None,
    per_example: str | os.PathLike[str] | None = None,
) -> dict[str, dict[str, Any]]:
    """Score a model, and return `{task: {"count": ..., METRIC: ..., METRIC_stderr: ...}}`.

    A task is `"NAME"`, `"NAME=FILE"`, or the keys of an entry of a recipe's `eval.tasks`. The
    options from `limit` to `sheet` go to each task that takes them and does not set them.
    `per_example` is a .jsonl or .csv file for the outcome of every example.
    """
    out = None if per_example is None else _check_output(Path(per_example))
    if batch_tokens is not None and batch_tokens < 1:
        raise InputError(f"The tokens in a batch must be 1 or more, not {batch_tokens}.")
    layout = {"seq_len": seq_len, "document_masking": document_masking}
    shared: dict[str, Any] = {
        "limit": limit,
        "shots": shots,
        "chat": chat,
        "max_tokens": max_tokens,
        **layout,
    }
    shared |= {"encoding": encoding, "sheet": sheet}
    options = _with_shared([tasks] if isinstance(tasks, str) else tasks, shared)
    if out is not None and any(task.path and Path(task.path) == out.resolve() for task in options):
        raise InputError(f"{out} is a task's own file. Choose another for the per-example output.")
    if out is not None:
        require_replaceable(out)
    opened = open_tasks(options)

    from treadle.devices.torch_settings import default_settings
    from treadle.evals.scorer import Scorer
    from treadle.inference.loading import load

    scores: dict[str, Scores] = {}
    with default_settings():
        if isinstance(model, str | os.PathLike):
            model = load(os.fspath(model), device, precision, revision)
        scorer = Scorer(model, batch_tokens)
        for label, task in opened.items():
            scorer.batcher.activity = label
            scores |= _score(scorer, task, label)
    if out is not None:
        _write_examples(out, scores)
    return {label: outcome.summary for label, outcome in scores.items()}


def _with_shared(tasks: Sequence[TaskLike], shared: dict[str, Any]) -> list[Task]:
    def checked(values: Any) -> Task:
        return validate(Task, values, folder=None, origin="task")

    if not tasks:
        raise InputError(f"Name a task: {', '.join([f'{LOSS}=FILE', *BENCHMARKS])}, or NAME=FILE.")
    parsed = [task if isinstance(task, Task) else checked(task) for task in tasks]
    for key, value in shared.items():
        takers = [number for number, task in enumerate(parsed) if takes(task, key)]
        if value is not None and not takers:
            raise InputError(f"The option {key} applies to none of these tasks. Leave it out.")
        for number in takers:
            parsed[number] = checked({key: value} | parsed[number].model_dump(exclude_none=True))
    return parsed


def _score(scorer: "Scorer", task: OpenTask, label: str) -> dict[str, Scores]:
    if isinstance(task, LossTask):
        from treadle.evals.held_out import score_loss

        scores, revision = score_loss(scorer, task), task.source.revision
    elif isinstance(task, ExampleTask):
        from treadle.evals.example_scores import score_examples

        scores, revision = score_examples(scorer, task), task.revision
    else:
        from treadle.evals.harness import score_harness_task

        return score_harness_task(scorer, task, label)
    source = {} if revision is None else {"revision": revision}
    return {label: Scores(scores.summary | source, scores.examples)}


def _check_output(path: Path) -> Path:
    if path.suffix.lower() not in (".jsonl", ".csv") or path.is_dir():
        raise InputError(f"The per-example output must be a .jsonl or .csv file, not {path}.")
    if not os.access(path.absolute().parent, os.W_OK):
        raise InputError(f"Cannot write {path}: its folder is missing or read-only.")
    return path


def _write_examples(path: Path, scores: dict[str, Scores]) -> None:
    rows = [{"task": label, **row} for label, its in scores.items() for row in its.examples]
    if path.suffix.lower() == ".jsonl":
        write_output(path, "".join(to_json(row) + "\n" for row in rows))
        return
    columns = list(dict.fromkeys(key for row in rows for key in row))
    cells = ([row.get(key) for key in columns] for row in rows)
    write_csv(
        path,
        columns,
        ([cell_text(list(c)) if isinstance(c, list | tuple) else c for c in row] for row in cells),
    )
