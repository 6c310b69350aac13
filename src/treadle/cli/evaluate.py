"""`treadle eval`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from treadle.cli.output import JsonFlag, show
from treadle.cli.plugin_flag import PluginFlag
from treadle.errors import InputError
from treadle.plugins.registry import load_plugins
from treadle.reports.scores import is_score
from treadle.reports.tables import text_table
from treadle.run_folder import RunFolder


def evaluate(
    model: str,
    /,
    *,
    task: Annotated[list[str] | None, Parameter(negative="")] = None,
    limit: int | None = None,
    shots: int | None = None,
    seq_len: int | None = None,
    document_masking: bool | None = None,
    chat: bool | None = None,
    max_tokens: int | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    per_example: Path | None = None,
    device: str = "auto",
    precision: Literal["auto", "fp32", "bf16"] = "auto",
    revision: str | None = None,
    batch_tokens: int | None = None,
    record: Annotated[list[int] | None, Parameter(negative="")] = None,
    plugin: PluginFlag = (),
    as_json: JsonFlag = False,
) -> None:
    """Score a model on held-out text or benchmarks.

    Parameters
    ----------
    model
        A run folder, a checkpoint, a Hugging Face folder or a hub id.
    task
        NAME, NAME=FILE or NAME=hub:DATASET; give it once for each task. The names are loss,
        hellaswag, nq, simpleqa_wiki, simpleqa_wiki_nll, gsm8k, any task of lm-eval, and any other
        name for your own multiple-choice or question file.
    limit
        Score only the first N examples of each task.
    shots
        Few-shot examples for each question. Default: 5 for nq, simpleqa and gsm8k, else 0.
    seq_len
        Tokens in a row of the loss task. Default: that of the model's run, else 1024.
    document_masking
        For the loss task: attend only within each document. Default: as in the model's run.
    chat
        Ask through the chat template. Default: for gsm8k and your own questions if the model has
        one, and not for lm-eval's tasks.
    max_tokens
        The most tokens in a reply, with its reasoning. Default: the task's own.
    encoding
        The encoding of the tasks' files, such as cp1254. Default: UTF-8, else detected.
    sheet
        The sheet of an xlsx file. Default: each visible one that has the columns.
    per_example
        A .jsonl or .csv file for the outcome of every example.
    device
        auto, cuda, mps or cpu.
    precision
        auto is bf16 where the hardware has it.
    revision
        The branch, tag or commit of a hub model.
    batch_tokens
        The most tokens in a batch. It shrinks by itself when memory runs out.
    record
        With a run as MODEL: score the checkpoint of this step on the run's eval.tasks, and write
        evals/step-N.json. This is what a separate evaluation runs.
    """
    load_plugins(plugin)
    options: dict[str, Any] = {
        "limit": limit,
        "shots": shots,
        "seq_len": seq_len,
        "document_masking": document_masking,
        "chat": chat,
        "max_tokens": max_tokens,
        "encoding": encoding,
        "sheet": sheet,
        "per_example": per_example,
        "revision": revision,
        "batch_tokens": batch_tokens,
    }
    if record:
        if task or any(value is not None for value in options.values()):
            raise InputError(
                "--record scores the run's own eval.tasks, so it takes no task options."
            )
        from treadle.planning.task_scores import score_step

        for step in sorted(record):
            scores = score_step(RunFolder(Path(model)), step, device, precision)
    else:
        from treadle.evals.evaluate import evaluate as score

        scores = score(model, task or [], device=device, precision=precision, **options)
    show(scores, _table(scores), as_json=as_json)


def _table(scores: dict[str, dict[str, Any]]) -> str:
    def number(value: float | None) -> str:
        return "" if value is None else f"{value:.4f}"

    rows = (
        [task, metric, number(value), number(metrics.get(f"{metric}_stderr")), metrics["count"]]
        for task, metrics in scores.items()
        for metric, value in metrics.items()
        if is_score(metric) and not isinstance(value, str)
    )
    return text_table(["task", "metric", "value", "stderr", "count"], rows)
