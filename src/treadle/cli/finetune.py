"""`treadle finetune`."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from treadle.cli.example_options import Ignored, template_variables
from treadle.cli.output import JsonFlag, show
from treadle.cli.plugin_flag import PluginFlag
from treadle.cli.recipes import describe_plan
from treadle.cli.slurm_options import NO_SLURM, SlurmFlags
from treadle.cli.train import NprocFlag, run_recipe
from treadle.plugins.registry import load_plugins
from treadle.recipe.data import LossOn
from treadle.recipe.schema import Recipe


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
    plans_here = slurm.dry_run and not slurm.slurm
    replace(slurm, dry_run=False).options(nproc)  # A stray flag is refused before the file is read.
    columns = {"question": question, "answer": answer, "context": context, "system": system}
    rows = {"limit": limit, "config": config, "split": split}
    source: dict[str, Any] = {**columns, **rows, "loss_on": loss_on, "loop_drills": loop_drills}
    source |= {"ignore": ignore, "chat_template_kwargs": template_variables(chat_template_kwargs)}
    if chat_template:
        overrides = (f"chat_template={chat_template}", *overrides)
    source |= {"encoding": encoding, "sheet": sheet}
    given = {key: value for key, value in source.items() if value is not None}
    recipe = finetune_recipe(model, file, overrides, given, edition_at(out.expanduser()))
    if plans_here:
        return _show_plan(recipe, 1 if nproc is None else nproc, as_json=json)
    return run_recipe(recipe, out, nproc=nproc, stop_at=stop_at, slurm=slurm, as_json=json)


def _show_plan(recipe: Recipe, processes: int, *, as_json: bool) -> int:
    """For this machine's device. No weights are downloaded, and the run's folder is not made."""
    import torch

    from treadle.devices.choice import pick_device, pick_dtype
    from treadle.host_memory import host_memory_bytes
    from treadle.planning.memory import GIB
    from treadle.planning.plan import plan
    from treadle.planning.resolve import resolve
    from treadle.transforms.frozen import trained_parameters

    device = pick_device(recipe.train.device)
    precision = "bf16" if pick_dtype(device, recipe.train.precision) == torch.bfloat16 else "fp32"
    memory = host_memory_bytes() / max(1, processes)
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    here = resolve(recipe).with_overrides(
        {"train.device": device.type, "train.precision": precision}
    )
    result = plan(here, processes, device_memory_gib=memory / GIB)
    result = replace(result, hours=None, device_tflops=None)  # They would be an H100's.
    trained = trained_parameters(here)
    lines = [
        f"{'device':<18} {processes} x {device.type} with {memory / GIB:.3g} GiB, {precision}",
        f"{'trained':<18} {trained:,} parameters, objective {here.objective.name}",
        describe_plan(result, processes, with_time=False),
    ]
    values = asdict(result) | {"trained_parameters": trained, "recipe": here.to_dict()}
    show(values, "\n".join(lines), as_json=as_json)
    return 0
