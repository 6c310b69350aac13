"""Fine-tuning arguments: transformers' `TrainingArguments`, and a script's form of them."""

import math
import re
from pathlib import Path
from typing import Any

from treadle.importers.common import PRECISIONS, note_batch
from treadle.importers.finetuning_keys import (
    DPO_LOSSES,
    DPO_ONLY,
    DPO_RULES,
    FLOAT8_OPERANDS,
    MATRICES,
    OTHER_TRAINERS,
    PROFILER_OPTIONS,
    RULES,
    TRANSFORMERS_SCRIPTS,
    TRL_ONLY,
    TRL_RULES,
)
from treadle.importers.rules import Rules, section
from treadle.importers.translation import ConfigFormat, Original, Translation, ratio

_NESTED = "training_args"
_TELLING_KEYS = {
    "per_device_train_batch_size",
    "num_train_epochs",
    "lr_scheduler_type",
    "gradient_accumulation_steps",
    "learning_rate",
    "output_dir",
    "model_name_or_path",
    "dataset_name",
}
_SCHEDULES = {
    "linear": "linear",
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",
    "constant": "constant",
    "constant_with_warmup": "constant",
    "inverse_sqrt": "inverse_sqrt",
}
_EXAMPLE_FORMATS = dict.fromkeys(("qa", "chat", "messages", "instruction"), "examples")
_PREFERENCE_FORMATS = ("dpo", "kto", "orpo", "preference")
_LOSS_NAMES = ("loss", "eval_loss", "val_loss")
# Gated, so that `plan` could not otherwise look at it.
_LLAMA_8B = re.compile(r"meta-llama/(Meta-)?Llama-3(\.1)?-8B(-Instruct)?")
_LLAMA_8B_SIZES = {
    "width": 4096,
    "layers": 32,
    "heads": 32,
    "kv_heads": 8,
    "ffn": 14336,
    "vocab_size": 128256,
    "tie_embeddings": False,
}


def _recognises(values: Any) -> bool:
    if not isinstance(values, dict) or isinstance(values.get("model"), dict):
        return False
    return isinstance(values.get(_NESTED), dict) or len(_TELLING_KEYS & set(values)) >= 2


def _translate(original: Original) -> list[Translation]:
    outer = dict(original.values)
    inner = outer.pop(_NESTED) if isinstance(outer.get(_NESTED), dict) else None
    if inner is None:
        rules = _rules(outer)
        jobs = [Translation(original, outer, rules)]
    else:
        # The outer keys describe the published model. They count where the inner ones are silent.
        nested = section(inner)
        silent = {key: value for key, value in outer.items() if nested.get(key) is None}
        repeated = {key: value for key, value in outer.items() if key not in silent}
        rules = _rules(nested | silent)
        jobs = [
            Translation(original, nested | silent, rules, prefix=f"{_NESTED}.", outside=silent),
            Translation(original, repeated, {}, kind=None),
        ]
        jobs[1].idle(f"{_NESTED} has it too, and takes precedence", *map(str, repeated))
    job = jobs[0]
    for part in (_objective, _model, _data, _length, _optimizer, _schedule, _computing, _float8):
        part(job)
    for part in (_lora, _checkpoints, _logging):
        part(job)
    if rules is DPO_RULES:
        _dpo(job)
    else:
        _mask(job, is_trl=rules is TRL_RULES)
    if not (job.has("learning_rate") or job.has("lr")):
        source = "transformers' TrainingArguments" if rules is RULES else "TRL"
        job.note("optimizer.lr", f"The file states no learning rate. This is that of {source}.")
    return jobs


def _rules(values: dict[str, Any]) -> Rules:
    losses = values.get("loss_type")
    first_loss = losses[0] if isinstance(losses, list) and losses else losses
    if values.keys() & DPO_ONLY or first_loss in DPO_LOSSES:
        return DPO_RULES
    return TRL_RULES if _is_trl(values) else RULES


def _is_trl(values: dict[str, Any]) -> bool:
    """Whether TRL's defaults hold. The scripts of transformers need `do_train` to train."""
    if values.keys() & TRANSFORMERS_SCRIPTS:
        return False
    is_trl_command = "dataset_name" in values and "do_train" not in values
    return is_trl_command or bool(values.keys() & TRL_ONLY)


def _objective(job: Translation) -> None:
    for method, keys in OTHER_TRAINERS.items():
        for key in filter(job.mentions, keys.split()):
            raise job.other_objective(key, f"it belongs to {method}")
    if job["format"] in _PREFERENCE_FORMATS:
        raise job.other_objective("format", f"it is {job['format']}")


def _dpo(job: Translation) -> None:
    [loss] = job["loss_type"] or ["sigmoid"]
    if (loss == "simpo" or job.mentions("simpo_gamma")) and not job.has("cpo_alpha"):
        raise job.other_objective("cpo_alpha", "it is 1 by default")
    job.put("objective.name", "dpo", "loss_type")
    job.put("objective.length_normalized", loss != "sigmoid" or None, "loss_type")
    if loss == "simpo":
        job.put("objective.margin", job["simpo_gamma"], "simpo_gamma")
    if loss == "simpo" or job["reference_free"] or job.has("cpo_alpha"):  # CPO has no reference.
        job.put("objective.reference_free", True, "reference_free", "cpo_alpha")
    elif name := job["ref_model_name_or_path"]:
        job.put("objective.reference", job.places.path_or_hub_id(name), "ref_model_name_or_path")
    if not job.has("loss_type"):
        job.note(
            "objective.name",
            "Assumed: the file is for DPO. One for ORPO or CPO can look the same, and treadle has "
            "neither.",
        )


def _model(job: Translation) -> None:
    key = job.first("model_id", "base_model", "model_name_or_path")
    if job[key] is None:
        job.put("model.from", job.places.path("path/to/model"))
        job.note("model.from", "The file names no model. Put yours here.")
    else:
        job.put("model.from", name := job.places.path_or_hub_id(job[key]), key)
        if not Path(name).is_absolute():
            job.put("model.revision", job["model_revision"], "model_revision")
        if _LLAMA_8B.fullmatch(name):
            job.settings |= {f"model.{size}": value for size, value in _LLAMA_8B_SIZES.items()}
            job.note(
                "model.width",
                "The file does not state the model's shape. These sizes are assumed from its "
                "name, so that `plan` needs no download. Remove them with another `from`.",
            )
    if job["tokenizer_name"]:
        job.put("tokenizer", job.places.path_or_hub_id(job["tokenizer_name"]), "tokenizer_name")
    if job["trust_remote_code"]:
        job.note(None, "trust_remote_code is not honoured: treadle never runs a model's own code.")
    if job["resume_from_checkpoint"] not in (None, "True", "False", "true", "false"):
        job.refuse("resume_from_checkpoint", "another trainer's optimizer state is not read")


def _data(job: Translation) -> None:
    key, source = job.first("train_file", "dataset", "dataset_name"), "data.sources.train"
    name = job.places.path_or_hub_id(job[key] or "path/to/questions.jsonl")
    if job[key] is None:
        job.note(f"{source}.path", "The file names no data. Put yours here.")
    if key == "train_file" or Path(name).is_absolute():
        job.put(f"{source}.path", name, key)
        if job["run_final_eval"]:
            job.idle("a local file has no splits", "run_final_eval")
            job.note("data.test", "The original scores a test split at the end. Name its file.")
    else:
        _hub_data(job, source, name, key)
    if job["validation_file"]:
        job.put("data.validation.path", job.places.path(job["validation_file"]), "validation_file")
    limit = job.first("num_samples", "max_train_samples")
    job.put(f"{source}.limit", job[limit], limit)
    kind = job.choose("format", {None: None, **_EXAMPLE_FORMATS, "text": "text"})
    job.put(f"{source}.kind", kind, "format")
    if "data.seq_len" not in job.settings:
        job.note("data.seq_len", "The file states no length of a row; treadle's default is 1024.")


def _mask(job: Translation, *, is_trl: bool) -> None:
    target, masks = "data.sources.train.loss_on", ("completion_only_loss", "assistant_only_loss")
    if any(job[mask] for mask in masks):
        job.put(target, "answers", *masks)
    elif job["completion_only_loss"] is False:
        job.put(target, "all", *masks)
    elif job["format"] == "text":
        return
    elif is_trl or job.has("assistant_only_loss"):
        job.put(target, "completions", *masks)
    else:
        job.note(
            target,
            "The file states neither columns, template nor mask. Assumed: the usual column names "
            "(else set `question` and `answer`), the model's chat template, and a loss on the "
            "answers (else `loss_on: all`).",
        )


def _hub_data(job: Translation, source: str, name: str, key: str) -> None:
    config = job.first("dataset_config_name", "dataset_config")
    dataset = {"hub": name, "config": job[config] or ("all" if job["combine_configs"] else None)}

    def put_split(target: str, split: str, *switches: str) -> None:
        job.put(f"{target}.hub", dataset["hub"], key, *switches)
        job.put(f"{target}.config", dataset["config"], config, "combine_configs")
        job.put(f"{target}.split", job[split], split)

    put_split(source, job.first("split", "dataset_train_split"))
    if job["dataset_test_split"] and not job["validation_file"] and _evaluates(job):
        put_split("data.validation", "dataset_test_split")
    if job["run_final_eval"]:
        put_split("data.test", "eval_split", "run_final_eval")
        job.put("data.test.limit", job["eval_samples"], "eval_samples")


def _evaluates(job: Translation) -> bool:
    return job[job.first("eval_strategy", "evaluation_strategy")] not in ("no", "False")


def _length(job: Translation) -> None:
    rows = job.first("batch_size", "per_gpu_train_batch_size", "per_device_train_batch_size")
    each = job[rows] * job["gradient_accumulation_steps"]
    job.put("train.batch_size", each, rows, "gradient_accumulation_steps")
    job.put("train.micro_batch_size", job[rows], rows)
    note_batch(job, each, None)
    epochs = job.first("num_epochs", "num_train_epochs")
    if job["max_steps"] <= 0:
        job.put("train.epochs", job[epochs], epochs)
        job.note(
            "train.epochs",
            "An epoch's last batch is filled from the next, and a warm-up ratio is not rounded, so "
            "lengths may differ from the Trainer's by a step an epoch.",
        )
        return
    job.put("train.steps", job["max_steps"], "max_steps")
    if epochs == "num_epochs":
        job.note(
            "train.steps",
            "Assumed: max_steps overrides num_epochs and the data repeats, as in transformers. If "
            f"the script stopped at the earlier limit, write `epochs: {job[epochs]:g}` instead.",
        )


def _optimizer(job: Translation) -> None:
    job.put("optimizer.name", "adamw", "optim")
    is_off = job["max_grad_norm"] <= 0 or (
        job.mentions("max_grad_norm") and not job.has("max_grad_norm")
    )
    job.put("optimizer.clip", None if is_off else job["max_grad_norm"], "max_grad_norm")
    job.settings.setdefault("optimizer.clip", None)


def _schedule(job: Translation) -> None:
    theirs = job["lr_scheduler_type"]
    name = job.choose("lr_scheduler_type", _SCHEDULES)
    job.put("schedule.name", name, "lr_scheduler_type")
    job.put("schedule.counts_from", 0)
    key = "warmup_steps" if job["warmup_steps"] > 0 else "warmup_ratio"
    warmup = job[key]
    if theirs == "constant" or warmup <= 0:
        job.put("schedule.warmup_steps", 0)
    elif warmup >= 1 and key == "warmup_steps":
        job.put("schedule.warmup_steps", int(warmup), key)
    elif job["max_steps"] > 0:
        job.put("schedule.warmup_steps", math.ceil(job["max_steps"] * warmup), key)
    else:
        job.put("schedule.warmup_fraction", warmup, key)
    if name == "inverse_sqrt" and warmup <= 0:
        job.refuse("lr_scheduler_type", "without a warm-up it has a timescale, which treadle lacks")
    if theirs == "cosine_with_min_lr":
        key = job.first("lr_scheduler_kwargs.min_lr", "lr_scheduler_kwargs.min_lr_rate")
        peak = job.settings["optimizer.lr"] if key.endswith("min_lr") else 1
        job.put("schedule.min_ratio", ratio(job.need(key), peak), key)
    if name == "cosine":
        key = "lr_scheduler_kwargs.num_cycles"
        job.put("schedule.cosine_cycle", ratio(0.5, job[key]), key)
    job.idle("this scheduler does not use it", "lr_scheduler_kwargs.num_cycles")


def _computing(job: Translation) -> None:
    key = job.first("torch_dtype", "dtype")
    if job["bf16"] or job["fp16"]:
        job.put("train.precision", "bf16", "bf16")
    else:
        precision = job.choose(key, PRECISIONS | {None: "fp32", "auto": "auto"})
        job.put("train.precision", precision, key)
    if PRECISIONS.get(job[key]) == "bf16" and not job["use_peft"]:
        job.note("train.precision", "The original loads bf16 weights; treadle's stay in fp32.")
    if job["disable_tf32"]:
        job.put("train.tf32", False, "disable_tf32")
    keys = ("gradient_checkpointing", "activation_checkpointing")
    for key in list(filter(job.has, keys)) or keys:
        job.put("train.recompute_every", 1 if job[key] else None, key)
    for key in ("use_cpu", "no_cuda"):
        job.put("train.device", "cpu" if job[key] else None, key)
    job.put("parallel.cpu_offload", True if "offload" in str(job["fsdp"]) else None, "fsdp")


def _float8(job: Translation) -> None:
    if not job["fp8"]:
        if job.has("input_dtype"):
            job.note("float8", "The float8 keys are set but inactive, as fp8 is false.")
        return
    if job["fp8_recipe"]:
        recipes = {name: name for name in ("rowwise", "tensorwise", "rowwise_with_gw_hp")}
        job.put("float8.recipe", job.choose("fp8_recipe", recipes), "fp8", "fp8_recipe")
        return
    job.put("float8.recipe", "tensorwise", "fp8")  # torchao's default, which the keys change.
    choices = {
        "scaling_granularity": {None: None, "tensorwise": "tensorwise", "axiswise": "axiswise"},
        "dtype": {None: None, "e4m3fn": "e4m3", "e4m3": "e4m3", "e5m2": "e5m2"},
    }
    for operand in FLOAT8_OPERANDS:
        for option, values in choices.items():
            key = f"{operand}_{option}"
            target = f"float8.{operand}.{option.removeprefix('scaling_')}"
            job.put(target, job.choose(key, values), key)


def _lora(job: Translation) -> None:
    if not job["use_peft"]:
        if job["load_in_4bit"]:
            job.refuse("load_in_4bit", "quantized weights are frozen, so they need use_peft")
        return
    if job["load_in_4bit"]:
        base = job.choose("bnb_4bit_quant_type", {"nf4": "nf4"})
        job.put("lora.base", base, "load_in_4bit", "bnb_4bit_quant_type")
    job.put("lora.rank", job["lora_r"], "use_peft", "lora_r")
    alpha = job["lora_alpha"] * (math.sqrt(job["lora_r"]) if job["use_rslora"] else 1)
    job.put("lora.alpha", alpha, "lora_alpha", "use_rslora")
    names = job["lora_target_modules"]
    if others := [n for n in names if n != "all-linear" and n.rpartition(".")[2] not in MATRICES]:
        job.refuse("lora_target_modules", f"treadle's LoRA has no matrix {others[0][:40]}")
    pattern = r"layers\." if names == ["all-linear"] else "|".join(map(re.escape, names))
    job.put("lora.filter", pattern, "lora_target_modules")
    if job["lora_dropout"]:
        job.refuse("lora_dropout", "treadle has no dropout")


def _interval(job: Translation, key: str) -> int | None:
    """An interval in steps. A value below 1 is a fraction of the run."""
    if job[key] >= 1:
        return int(job[key])
    return math.ceil(job[key] * job["max_steps"]) if job["max_steps"] > 0 else None


def _checkpoints(job: Translation) -> None:
    every = _interval(job, "save_steps") if job["save_strategy"] == "steps" else None
    job.put("checkpoint.every", every, "save_strategy", "save_steps")
    if (job["save_total_limit"] or 0) > 0:
        job.put("checkpoint.keep", job["save_total_limit"], "save_total_limit")
    else:
        job.put("checkpoint.keep_every", every, "save_total_limit")
    strategy = job.first("eval_strategy", "evaluation_strategy")
    if job[strategy] == "steps":
        key = job.first("eval_steps", "logging_steps")
        job.put("eval.every", _interval(job, key), strategy, key)
    if job["save_best_metric"]:
        job.put("checkpoint.keep_best", 1, "save_best_metric")
    if job["load_best_model_at_end"]:
        job.put("train.final_model", "best", "load_best_model_at_end", "metric_for_best_model")
        if job["metric_for_best_model"] not in _LOSS_NAMES:
            job.refuse("metric_for_best_model", "the best model has the lowest validation loss")
    if job["save_best_metric"] not in (None, *_LOSS_NAMES):
        job.note("checkpoint.keep_best", "The best checkpoint has the lowest validation loss.")
    if not any(key.startswith("data.validation.") for key in job.settings):
        job.note(
            "data.validation_fraction",
            "The file names no validation data, so a part of the training data is held out.",
        )


def _logging(job: Translation) -> None:
    job.put("logging.every", _interval(job, "logging_steps"), "logging_steps")
    if "tensorboard" in job["report_to"]:
        job.put("logging.tensorboard", True, "report_to")
    if job["use_wandb"] or "wandb" in job["report_to"]:
        job.put("logging.wandb", {}, "use_wandb", "report_to")
        job.put("logging.wandb.entity", job["wandb_entity"], "wandb_entity")
        job.put("logging.wandb.name", job["run_name"], "run_name")
        job.note("logging.wandb", "Needs an account, or WANDB_MODE=offline. Without W&B: null.")
    if job["enable_profiler"]:
        job.put("logging.profile", {}, "enable_profiler")
        for theirs, (ours, _) in PROFILER_OPTIONS.items():
            job.put(f"logging.profile.{ours}", job[f"profiler_{theirs}"], f"profiler_{theirs}")


FINETUNING = ConfigFormat("fine-tuning arguments", _recognises, _translate, RULES)
