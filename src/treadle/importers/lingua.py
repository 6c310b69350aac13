"""Configs of lingua and amaia."""

import math
from pathlib import PurePosixPath
from typing import Any

from treadle.importers import rules
from treadle.importers.common import (
    LOADED,
    PRECISIONS,
    as_list,
    note_batch,
    note_no_validation,
    put_wandb,
)
from treadle.importers.lingua_keys import RULES
from treadle.importers.places import entries
from treadle.importers.translation import ConfigFormat, Original, Translation, plain_name, ratio

_SHARD = "distributed.dp_shard"
_DEPTHS = {
    "disabled": "none",
    "current_depth": "current",
    "global_depth": "global",
    "dim_ratio": "width",
}
_SCHEDULES = {
    "cosine": "cosine",
    "linear": "linear",
    "inv_sqrt": "inverse_sqrt",
    "constant": "constant",
    "wsd": "wsd",
}
_ROPE_SCALING = {
    "scale_factor": "factor",
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
    "old_context_len": "original_context",
}


def _recognises(values: Any) -> bool:
    model = values.get("model") if isinstance(values, dict) else None
    return isinstance(model, dict) and (
        ("dim" in model and "n_layers" in model) or ("optim" in values and "dump_dir" in values)
    )


def _translate(original: Original) -> list[Translation]:
    job = Translation(original, original.values, RULES)
    for part in (_shape, _start, _rope, _sources, _tokenizer, _batch, _schedule, _computing):
        part(job)
    for part in (_float8, _checkpoints, _tasks, _logging):
        part(job)
    job.put("optimizer.name", "adamw")
    job.put("optimizer.decayed", ["matrices", "embedding", "head", "norms", "biases"])
    return [job]


def _shape(job: Translation) -> None:
    width = job["model.dim"]
    if job["model.n_heads"] is None:
        job.put("model.heads", width // job.need("model.head_dim"), "model.head_dim")
    keys = ("model.ffn_exp", "model.ffn_dim_multiplier", "model.multiple_of")
    expansion, multiplier, multiple = (job[key] for key in keys)
    ffn = int(multiplier * int(2 * expansion * width / 3))
    job.put("model.ffn", multiple * math.ceil(ffn / multiple), *keys)
    if job["model.vocab_size"] > 0:
        job.put("model.vocab_size", job["model.vocab_size"], "model.vocab_size")
    else:
        job.note("model.vocab_size", "Not stated: the tokenizer's, rounded up to a multiple of 64.")
    if (job["model.sliding_window"] or math.inf) < job.settings["data.seq_len"]:
        job.refuse("model.sliding_window", "it is not imported; treadle's key is model.window.size")
    masks = job.choose("model.attn_bias_type", {"causal": False, "doc_causal": True})
    job.put("data.document_masking", masks, "model.attn_bias_type")


def _start(job: Translation) -> None:
    method = job.first("model.init_method", "model.init_std_factor")
    key = job.first("continue_from.checkpoint_dir", "checkpoint.init_ckpt_path")
    if not job[key]:
        job.put("model.init.name", "lingua")
        job.put("model.init.depth", job.choose(method, _DEPTHS), method)
        job.put("model.init.std", job["model.init_base_std"], "model.init_base_std")
    else:
        job.idle(LOADED, method, "model.init_base_std")
        job.put("model.from", job.places.path(job[key]), key)
        job.note(
            "model.from",
            "This must be a Meta or Hugging Face folder. Of a distributed checkpoint (*.distcp), "
            "name the folder `consolidated` that lingua's consolidate_checkpoints() writes.",
        )


def _rope(job: Translation) -> None:
    key = "model.pos_embed_impl"
    if job.choose(key, {"rope": False, "scaled_rope": True}):
        for theirs, ours in _ROPE_SCALING.items():
            source = f"model.scaled_rope.{theirs}"
            job.put(f"model.rope_scaling.{ours}", job[source], source)
        job.put("model.rope_theta", job["model.rope_theta"], key)
        if job["model.scaled_rope.use_attn_scale"]:
            job.refuse(
                "model.scaled_rope.use_attn_scale", "in treadle, attention is not scaled by length"
            )
        return
    job.put("model.rope_scaling", "none", key)
    if job.has("model.scaled_rope"):
        job.note(
            "model.rope_scaling",
            "RoPE scaling is configured but inactive, as pos_embed_impl is `rope`. It stays off, "
            "even for a base model that was trained with it. To keep the base model's: null.",
        )


def _sources(job: Translation) -> None:
    key, given = "data.sources", job.need("data.sources")
    if isinstance(given, dict):
        given = [{"path": path, "weight": weight} for path, weight in given.items()]
    sources: dict[str, Any] = {}
    for source in job.read(key, as_list(given), rules.each(rules.section)):
        if source.get("type", "pretrain") != "pretrain":
            raise job.other_objective(key, "a source's type is not `pretrain`")
        if set(source) - {"path", "type", "weight"}:
            job.refuse(key, "a source has a path, a weight and the type `pretrain`, and no more")
        if not source.get("path"):
            raise job.error(key, "a source has no path")
        path = PurePosixPath(job["data.root_dir"], job.read(key, source["path"], rules.text))
        name = plain_name(path.name)
        sources[f"{name}_{len(sources) + 1}" if name in sources else name] = {
            "path": job.places.path(str(path)),
            "weight": job.read(key, source.get("weight", 1), rules.number),
        }
    for source in sources.values():
        # Such a folder also holds validation files, which lingua's loader passes over.
        if any(file.match("*.chunk.*.jsonl") for file in entries(source["path"])):
            source["path"] += "/*.chunk.*.jsonl"
    job.put(key, sources, key, "data.root_dir")
    if job.choose("data.loader", {None: False, "new": True}):
        job.put("data.weights_count", "tokens", "data.loader")
        job.note(
            "data.weights_count",
            "Assumed: amaia's `new` loader mixes whole rows, so weights are shares of the tokens. "
            "lingua's draws a source for each document; for that, write `documents`.",
        )
    else:
        job.put("data.weights_count", "documents")
    note_no_validation(job)


def _tokenizer(job: Translation) -> None:
    name, path = "data.tokenizer.name", "data.tokenizer.path"
    if job[name] == "bytes":
        job.put("tokenizer", "bytes", name)
        job.note("tokenizer", "treadle's bytes have one id for BOS and EOS; lingua's have two.")
    else:
        job.put("tokenizer", job.places.path_or_hub_id(job.need(path)), name, path)


def _batch(job: Translation) -> None:
    rows = job.first("batch_size", "data.batch_size")
    each = job[rows] * job["grad_acc_steps"]
    readers, keys = _data_parallel_size(job)
    job.put("train.batch_size", each * (readers or job[_SHARD]), rows, "grad_acc_steps", *keys)
    job.put("train.micro_batch_size", job[rows], rows)
    note_batch(job, each, readers, assumed=job[_SHARD])


def _data_parallel_size(job: Translation) -> tuple[int | None, list[str]]:
    """The data-parallel size, or None if only the launch decides it, and the keys that give it."""
    if job[key := "distributed.dp_size"]:
        return job[key], [key]
    if job.has("distributed.gpus_per_node"):
        keys = [f"distributed.{key}" for key in ("num_nodes", "gpus_per_node", "tp_size")]
        return max(1, job[keys[0]] * job[keys[1]] // job[keys[2]]), keys
    # lingua raises dp_replicate at launch until it fills the devices, so 1 says nothing.
    replicas = job[key := "distributed.dp_replicate"]
    return (job[_SHARD] * replicas if replicas > 1 else None), [_SHARD, key]


def _schedule(job: Translation) -> None:
    name = job.choose("optim.scheduler", _SCHEDULES)
    job.put("schedule.name", name, "optim.scheduler")
    job.put("schedule.counts_from", 0)
    if name == "constant":
        job.put("schedule.warmup_steps", 0)
        return
    job.put("schedule.warmup_steps", job["optim.warmup"], "optim.warmup")
    job.put("schedule.min_ratio", job["optim.lr_min_ratio"], "optim.lr_min_ratio")
    cycle = job["optim.cycle_length"]
    if (name == "cosine" and cycle < 1) or (name == "wsd" and cycle != 1):
        job.refuse("optim.cycle_length", "in treadle, schedules do not restart")
    elif name == "cosine":
        job.put("schedule.cosine_cycle", cycle, "optim.cycle_length")
    if name == "cosine":
        job.put("schedule.cosine_power", job["optim.cosine_theta"], "optim.cosine_theta")
    elif name == "inverse_sqrt":
        job.put("schedule.exponent", job["optim.exp_factor"], "optim.exp_factor")
    elif name == "wsd":
        steps = job["optim.n_steps"] or job["steps"]
        key = job.first("optim.cooldown", "optim.decay_fraction")
        decay = job[key] if key == "optim.cooldown" else int(steps * job[key])
        job.put("schedule.decay_fraction", ratio(decay, steps), key)
        job.put("schedule.decay_shape", "inverse")
        if job["optim.warmup"] > steps - decay:
            job.refuse("optim.warmup", "the decay cannot start within the warm-up")


def _computing(job: Translation) -> None:
    key = "distributed.model_dtype"
    job.put("train.precision", job.choose(key, PRECISIONS), key)
    mode, option = "distributed.ac_mode", "distributed.selective_ac_option"
    selective = "distributed.selective_activation_checkpointing"
    every = job.choose(mode, {"none": int(job[selective]), "full": 1, "selective": None})
    if every is None:
        every = 1 if job[option] == "op" else job.read(option, job[option], rules.count)
        job.put("train.recompute_every", every, option)
    job.put("train.recompute_every", every, mode, selective)
    if job["distributed.compile"]:
        key = "distributed.partitioner_ac_budget"
        job.put("train.activation_memory_budget", job[key], key)


def _float8(job: Translation) -> None:
    key = job.first("distributed.fp8_recipe", "distributed.float8_recipe")
    if job[key] is None:
        return
    recipe = job.choose(key, {"rowwise": "rowwise_with_gw_hp", "tensorwise": "tensorwise"})
    job.put("float8.recipe", recipe, key)
    if recipe != "tensorwise":
        job.put("float8.power_of_two_scales", False, key)
        job.note("float8.recipe", "The nearest to lingua's `rowwise`: weight gradients are bf16.")
    key = job.first("distributed.fp8_filter", "distributed.float8_filter")
    job.put("float8.filter", job[key], key)
    if healing := job["distributed.fp8_healing"]:
        until = healing if healing < 1 else min(1, ratio(healing, job["steps"]))
        job.put("float8.until", until, "distributed.fp8_healing")
        job.note("float8.until", "Assumed: fp8_healing is the step or part at which float8 ends.")


def _checkpoints(job: Translation) -> None:
    for_good = {}
    key = job.first("checkpoint.keep_latest", "checkpoint.dump.keep")
    if job[key] > 0:
        job.put("checkpoint.keep", job[key], key)
    else:
        for_good[key] = job.settings["checkpoint.every"]
    if job["checkpoint.keep_eval_checkpoints"]:
        for_good["checkpoint.keep_eval_checkpoints"] = job.settings["eval.every"]
    elif job.has("checkpoint.eval") and job["checkpoint.eval.keep"] <= 0:
        for_good["checkpoint.eval.keep"] = job.settings["eval.every"]
    job.put("checkpoint.keep_every", min(for_good.values(), default=None), *for_good)


def _tasks(job: Translation) -> None:
    key = job.first("eval.tasks", "eval.harness.tasks")
    limit, shots = job.first("eval.max_samples", "eval.harness.limit"), "eval.harness.num_fewshot"
    files = entries(job.places.path(job["eval.dataset_dir"])) if job["eval.dataset_dir"] else []
    tasks = []
    for given in job[key] or ():
        options = given if isinstance(given, dict) else {"task": given}
        for name in job.read(key, options.get("task") or "", rules.text).replace(",", " ").split():
            own = [str(file) for file in files if file.name.startswith(name.removesuffix("_nll"))]
            task = {"name": name, "shots": options.get("num_fewshot", job[shots])}
            task |= {"limit": job[limit], "path": own[0] if len(own) == 1 else None}
            tasks.append({option: value for option, value in task.items() if value is not None})
    if not tasks:
        return
    local = ["eval.dataset_dir"] if any("path" in task for task in tasks) else []
    job.put("eval.tasks", tasks, key, limit, shots, *local)
    if key == "eval.tasks":
        job.note(
            "eval.tasks",
            "amaia's prompts are not published, so scores follow the public conventions. "
            "A task without a `path` is read from the hub.",
        )
    key = job.first("eval_on_gpus", "async_eval_gpus")
    job.put("eval.separate", job[key] and True, key)


def _logging(job: Translation) -> None:
    switch = "logging.enable_wandb"
    if job[switch] or (job[switch] is None and job.has("logging.wandb")):
        put_wandb(job, "logging.wandb", switch)
        job.put("logging.wandb.name", job["name"], "name")
    if job["logging.enable_otel"]:
        job.put("logging.otel", {}, "logging.enable_otel")
        job.note("logging.otel", "The file names no collector. Set logging.otel.endpoint.")
    if job["profiling.run"]:
        start, steps = "profiling.profile_warmup", "profiling.profile_steps"
        job.put("logging.profile.wait", job[start], "profiling.run", start)
        job.put("logging.profile.active", job[steps], steps)
        job.put("logging.profile.memory", job["profiling.mem_steps"] > 0, "profiling.mem_steps")
        job.idle("memory is recorded with the trace", "profiling.mem_warmup")


LINGUA = ConfigFormat("lingua/amaia", _recognises, _translate, RULES)
