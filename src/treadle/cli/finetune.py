"""`treadle finetune`."""

from pathlib import Path
from typing import Any

from treadle.cli.example_options import Ignored, template_variables
from treadle.cli.output import JsonFlag
from treadle.cli.plugin_flag import PluginFlag
from treadle.cli.slurm_options import NO_SLURM, SlurmFlags
from treadle.cli.train import NprocFlag, run_recipe
from treadle.plugins.registry import load_plugins
from treadle.recipe.data import LossOn


def finetune(
    model: str,
    file: str,
    /,
    *overrides: str,
    out: Path,
    question: str | None = None,
    answer: str | None = None,
    context: str | None = None,
    system: str | None = None,
    ignore: Ignored = None,
    chat_template: str | None = None,
    chat_template_kwargs: str | None = None,
    loss_on: LossOn | None = None,
    loop_drills: float | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    limit: int | None = None,
    config: str | None = None,
    split: str | None = None,
    nproc: NprocFlag = None,
    stop_at: int | None = None,
    slurm: SlurmFlags = NO_SLURM,
    plugin: PluginFlag = (),
    json: JsonFlag = False,
) -> int:
    """Fine-tune a model on a file of questions or chats, or with DPO on one of pairs.

    Parameters
    ----------
    model
        A run folder, a checkpoint, a Hugging Face or Meta folder, or a hub id.
    file
        A CSV, TSV, xlsx, JSON, JSONL or Parquet file, a folder of them, or a hub dataset.
    overrides
        Changes to the recipe, as KEY=VALUE: train.epochs=1, lora.rank=16, data.test=FILE,
        data.validation_fraction=0.2, objective.teacher=MODEL.
    out
        The run's folder.
    question
        The column of questions, where its name is not a usual one.
    answer
        The column of answers.
    context
        The column of text that goes before the question.
    system
        The column of system messages.
    ignore
        A column, or a key of messages, that is not to be read. Repeat it for more.
    chat_template
        A Jinja file, a model whose template to take, or `builtin`.
    chat_template_kwargs
        Variables for the template, as JSON: '{"enable_thinking": true}'.
    loss_on
        Train on the answers (the default), or on every token.
    loop_drills
        The fraction of the examples that also teach the model to stop repeating itself.
    encoding
        The file's encoding, such as cp1254. Default: UTF-8, else the one that is detected.
    sheet
        The sheet of an xlsx file. Default: each visible one that has the columns.
    limit
        Use only the first N examples.
    config
        The hub dataset's configuration, or `all` to combine them.
    split
        The hub dataset's split. Default: train.
    stop_at
        Save and stop after this step, with exit code 75.
    """
    from treadle.planning.finetune import finetune_recipe
    from treadle.planning.preflight import edition_at

    load_plugins(plugin)
    slurm.options(nproc)  # A stray flag is refused before the file is read.
    columns = {"question": question, "answer": answer, "context": context, "system": system}
    rows = {"limit": limit, "config": config, "split": split}
    source: dict[str, Any] = {**columns, **rows, "loss_on": loss_on, "loop_drills": loop_drills}
    source |= {"ignore": ignore, "chat_template_kwargs": template_variables(chat_template_kwargs)}
    if chat_template:
        overrides = (f"chat_template={chat_template}", *overrides)
    source |= {"encoding": encoding, "sheet": sheet}
    given = {key: value for key, value in source.items() if value is not None}
    recipe = finetune_recipe(model, file, overrides, given, edition_at(out.expanduser()))
    return run_recipe(recipe, out, nproc=nproc, stop_at=stop_at, slurm=slurm, as_json=json)
