"""Configs of OLMo's trainer, and the quantization-aware training of its fork."""

import math
import re
from collections import Counter
from typing import Any

from treadle.importers import rules
from treadle.importers.common import LOADED, PRECISIONS, note_no_validation, put_wandb
from treadle.importers.olmo_keys import RULES
from treadle.importers.places import as_glob
from treadle.importers.translation import ConfigFormat, Original, Translation, ratio

_SCHEDULES = {
    "cosine_with_warmup": "cosine",
    "linear_with_warmup": "linear",
    "inverse_sqrt_with_warmup": "inverse_sqrt",
    "constant_with_warmup": "constant",
    "constant": None,
}
_RECOMPUTE_EVERY = {"one_in_two": 2, "one_in_three": 3, "one_in_four": 4, "one_in_eight": 8}
_TASKS = {"openbook_qa": "openbookqa", "commitment_bank": "cb"} | {
    name: name
    for names in (
        ("hellaswag", "piqa", "winogrande", "boolq", "sciq", "arc_easy", "arc_challenge"),
        ("copa", "rte", "mrpc", "sst2", "commonsense_qa", "social_iqa"),
    )
    for name in names
}


def _recognises(values: Any) -> bool:
    model = values.get("model") if isinstance(values, dict) else None
    return isinstance(model, dict) and (
        ("d_model" in model and "n_layers" in model) or "global_train_batch_size" in values
    )


def _translate(original: Original) -> list[Translation]:
    job = Translation(original, original.values, RULES)
    for part in (_shape, _start, _levels, _data, _length, _optimizer, _schedule, _computing):
        part(job)
    for part in (_instance_filter, _checkpoints, _evaluators, _logging):
        part(job)
    return [job]


def _shape(job: Translation) -> None:
    key = job.first("model.mlp_hidden_size", "model.mlp_ratio")
    fused = int(job[key] * (job["model.d_model"] if key == "model.mlp_ratio" else 1))
    job.put("model.ffn", fused // 2, key)
    job.note("model.ffn", f"Half of OLMo's {fused}, which counts the up and the gate matrix.")
    if job["model.multi_query_attention"]:
        job.put("model.kv_heads", 1, "model.multi_query_attention")
    key = "model.embedding_size"
    if job.mentions(key) and job[key] is None:
        key = "model.vocab_size"
    rows = job[key] or 50304
    job.put("model.vocab_size", rows, key)
    eos, vocabulary = job["model.eos_token_id"], job["model.vocab_size"]
    if vocabulary <= eos < rows:
        job.note(
            "data.eos_id",
            f"This EOS id lies beyond the tokenizer's vocabulary of {vocabulary}, but inside the "
            f"table of {rows} rows. It is kept, and trained like any other.",
        )


def _start(job: Translation) -> None:
    if job["load_path"]:
        job.idle(LOADED, "model.init_fn")
    elif job["model.init_fn"] == "mitchell":
        job.put("model.init.name", "mitchell", "model.init_fn")
    else:
        job.refuse("model.init_fn", "treadle has only `mitchell`, and would start as GPT-2 does")
        job.put("model.init.std", job["model.init_std"], "model.init_std")
    if not job["load_path"]:
        return
    job.put("model.from", job.places.path(job["load_path"]), "load_path")
    job.note(
        "model.from",
        "treadle reads neither OLMo's checkpoints nor what OLMo's scripts convert them to. Name a "
        "Hugging Face Llama folder of these weights. Random weights never stand in for them.",
    )
    for key in ("reset_optimizer_state", "reset_trainer_state"):
        if job[key]:
            job.idle("it agrees with treadle, which loads only the weights", key)
        else:
            job.refuse(key, "only the weights of another trainer's checkpoint are read")
    if job["reset_optimizer_state"] and not job["reset_trainer_state"]:
        job.note("schedule", "OLMo would add a second warm-up at the loaded step; this has none.")


def _levels(job: Translation) -> None:
    key, scales = "model.linear_type", "model.num_trilm_matrix_scales"
    if job[key] == "floatlm":
        return
    values = re.fullmatch(r"values(\d{1,3})", job[key])
    if values is None and job[key] != "trilm":
        job.refuse(key, "treadle has only floatlm, trilm and valuesN")
        return
    job.put("quantize.levels", int(values[1]) if values else 3, key)
    job.put("quantize.scales", "matrix" if job[scales] == 1 else job[scales], scales)
    job.put("quantize.fused", job["model.block_type"] != "llama")
    job.note("quantize.fused", "Assumed: OLMo's fused QKV shares its scales, as do up and gate.")
    if values:
        job.note(
            "quantize.levels",
            f"`{job[key]}` has no published definition. This is treadle's own proposal: evenly "
            "spaced levels, whose distance is quantize.step_factor times the mean magnitude.",
        )


def _token_paths(job: Translation, key: str, data: dict[str, Any]) -> list[str]:
    groups = [data.get("paths"), *job.read(key, data.get("datasets") or {}, rules.section).values()]
    names = (
        name for group in groups if group for name in job.read(key, group, rules.each(rules.text))
    )
    return [job.places.path(name) for name in names]


def _data(job: Translation) -> None:
    key = job.first("data.datasets", "data.paths")
    paths = _token_paths(job, key, {key.removeprefix("data."): job.need(key)})
    if repeated := [path for path, times in Counter(paths).items() if times > 1]:
        job.refuse(key, f"treadle reads a file once, and {len(repeated)} are listed more often")
    paths = list(dict.fromkeys(paths))
    pattern = as_glob(paths)
    job.put("data.sources.tokens.path", pattern or (paths[0] if len(paths) == 1 else paths), key)
    if pattern:
        job.note(
            "data.sources.tokens.path",
            f"This stands for the {len(paths)} files that the original lists, and must match no "
            "others.",
        )
    dtype = job.choose("data.memmap_dtype", {"uint16": "uint16", "uint32": "uint32"})
    if (dtype == "uint16") != (job.settings["model.vocab_size"] <= 1 << 16):
        job.put("data.sources.tokens.dtype", dtype, "data.memmap_dtype")
    name = job["tokenizer.identifier"]
    name = "openai-community/gpt2" if name == "gpt2" else job.places.path_or_hub_id(name)
    job.put("tokenizer", name, "tokenizer.identifier")
    length = job["model.max_sequence_length"]
    job.note(
        "data.seq_len",
        f"OLMo's loss divisor is {length} for a row's {length - 1} targets, so its loss and "
        f"gradient are {1 / length:.2%} too small. Here a row has {length} targets, and the loss "
        "is their mean.",
    )


def _instance_filter(job: Translation) -> None:
    section = "data.instance_filter"
    if not job.has(section):
        return
    # OLMo's search finds nothing that has fewer than three copies.
    for name, least in (("min_period", 1), ("max_period", 1), ("max_count", 3)):
        key = f"{section}.repetition_{name}"
        job.put(f"{section}.{name}", max(least, job[key]), key, section)
    job.note(
        f"{section}.max_count",
        "A filtered row still counts in OLMo's loss divisor. Here the loss is the mean over the "
        "other rows' targets.",
    )


def _tokens_per_step(job: Translation) -> int:
    return int(job["global_train_batch_size"] * job["model.max_sequence_length"])


def _length(job: Translation) -> None:
    key, duration = "max_duration", job["max_duration"].strip()
    if duration.endswith("ep"):
        job.put("train.epochs", job.read(key, duration[:-2], rules.count), key)
    elif duration.endswith("T"):
        tokens = job.read(key, duration[:-1], rules.positive)
        job.put("train.steps", math.ceil(tokens / _tokens_per_step(job)), key)
    else:
        job.put("train.steps", job.read(key, duration, rules.count), key)
    steps = job.settings.get("train.steps")
    stops = {key: job[key] for key in ("stop_at", "stop_after") if job[key]}
    if not stops:
        job.note("train.steps", "OLMo runs 10 steps past the end if data is left; this does not.")
    elif steps is None:
        job.refuse(next(iter(stops)), "with a length in epochs, pass --stop-at to `train` instead")
    elif min(stops.values()) != steps:
        job.put("train.steps", min(stops.values()), *stops)
        job.put("schedule.steps", steps, key)
    job.put("train.max_bad_steps", 1)


def _optimizer(job: Translation) -> None:
    job.put("optimizer.name", "adamw", "optimizer.name")
    if len(betas := job["optimizer.betas"]) != 2:
        raise job.error("optimizer.betas", "should be two numbers")
    job.put("optimizer.beta1", betas[0], "optimizer.betas")
    job.put("optimizer.beta2", betas[1], "optimizer.betas")
    keys = [f"optimizer.{key}" for key in ("decay_embeddings", "decay_norm_and_bias")]
    exempt = job["optimizer.no_decay_norm_and_bias"]
    embedding, norms = (job[key] if exempt is None else not exempt for key in keys)
    decays = {"matrices": True, "embedding": embedding, "head": True, "norms": norms}
    decayed = [kind for kind, is_decayed in decays.items() if is_decayed]
    job.put("optimizer.decayed", decayed, *keys, "optimizer.no_decay_norm_and_bias")
    job.put("optimizer.clip", job["max_grad_norm"], "max_grad_norm")
    job.settings.setdefault("optimizer.clip", None)
    key = "scheduler.remove_weight_decay_in_second_half"
    job.put("optimizer.weight_decay_until", 0.5 if job[key] else None, key)
    if job["softmax_auxiliary_loss"]:
        key = "auxiliary_loss_multiplier"
        job.put("train.z_loss", job[key], key, "softmax_auxiliary_loss")


def _schedule(job: Translation) -> None:
    name = job.choose("scheduler.name", _SCHEDULES)
    job.put("schedule.name", name or "constant", "scheduler.name")
    unit = job.choose("scheduler.units", {"steps": 1, "tokens": _tokens_per_step(job)})
    if name is None:
        job.put("schedule.warmup_steps", 0, "scheduler.units")
        return
    warmup, end = job["scheduler.t_warmup"], job["scheduler.t_max"]
    job.put("schedule.warmup_steps", round(warmup / unit), "scheduler.t_warmup", "scheduler.units")
    if warmup % unit or (end or 0) % unit:
        job.note("schedule.warmup_steps", "The schedule's tokens are rounded to whole steps.")
    start = job["scheduler.warmup_min_lr"]
    share = 0.1 if start is None else ratio(start, job["optimizer.learning_rate"])
    job.put("schedule.warmup_from", share, "scheduler.warmup_min_lr")
    if start is None:
        job.note("schedule.warmup_from", "A null warmup_min_lr means a tenth of the peak, not 0.")
    if name in ("cosine", "linear"):
        job.put("schedule.min_ratio", job["scheduler.alpha_f"], "scheduler.alpha_f")
        if job["scheduler.alpha_f"] == 0:
            job.put("schedule.reaches_zero", True)
        job.put("schedule.steps", end and round(end / unit), "scheduler.t_max")


def _computing(job: Translation) -> None:
    job.put("train.precision", job.choose("precision", PRECISIONS), "precision")
    if job["fsdp.precision"] == "pure":
        job.note("train.precision", "Gradients are reduced in fp32, not in bf16 as under `pure`.")
    job.put("train.compile", job["compile"] not in (None, False), "compile")
    key = "activation_checkpointing"
    if job[key] not in (None, "False"):
        job.put("train.recompute_every", _RECOMPUTE_EVERY.get(job[key], 1), key)
    job.idle("it is switched off", key)
    key = "fsdp.sharding_strategy"
    keeps = job[key] in ("SHARD_GRAD_OP", "_HYBRID_SHARD_ZERO2")
    job.put("parallel.reshard_after_forward", not keeps, key)
    if rows := job["device_train_batch_size"]:
        job.note(
            "train.batch_size",
            f"The saved device batch implies {job['global_train_batch_size'] // rows} devices. "
            "The batch is the same on any number.",
        )


def _checkpoints(job: Translation) -> None:
    for_good = {}
    keep, unsharded = "save_num_checkpoints_to_keep", "save_interval_unsharded"
    if job[keep] < 0:
        for_good[keep] = job["save_interval"]
    elif job[keep]:
        job.put("checkpoint.keep", job[keep], keep)
    if job[unsharded] and job["save_num_unsharded_checkpoints_to_keep"]:
        for_good[unsharded] = for_good["save_num_unsharded_checkpoints_to_keep"] = job[unsharded]
    job.put("checkpoint.keep_every", min(for_good.values(), default=None), *for_good)


def _evaluators(job: Translation) -> None:
    key = "evaluators"
    paths, labels = [], []
    for evaluator in job[key]:
        if evaluator.get("type") == "downstream":
            labels.append(str(evaluator.get("label")))
        else:
            paths += _token_paths(job, key, job.read(key, evaluator.get("data"), rules.section))
    if paths:
        job.put("data.validation.path", paths, key)
        job.put("data.validation.dtype", job.settings.get("data.sources.tokens.dtype"))
        job.note("data.validation.path", "OLMo scores each of these apart; here they are one set.")
    else:
        note_no_validation(job)
    if labels:
        job.put(
            "eval.tasks", [_TASKS[name] for name in dict.fromkeys(labels) if name in _TASKS], key
        )
        others = ", ".join(label for label in labels if label not in _TASKS)
        left_out = f" Left out, for want of an equivalent: {others}." if others else ""
        job.note("eval.tasks", f"The prompts are lm-eval's, not OLMo's.{left_out}")


def _logging(job: Translation) -> None:
    if job.has("wandb"):
        put_wandb(job, "wandb")
    job.put("logging.profile", {} if job["torch_profiling"] else None, "torch_profiling")
    key = "speed_monitor.gpu_flops_available"
    job.put("logging.peak_tflops", job[key] and job[key] / 1e12, key)


OLMO = ConfigFormat("OLMo", _recognises, _translate, RULES)
