"""The provenance record of tiny-llm's tuning campaigns, as campaigns and replay tables."""

import math
import re
from fractions import Fraction
from typing import Any

from treadle.importers.rules import (
    KERNELS,
    LAYOUT,
    LOADER,
    ORDER,
    OUTPUT,
    SAVING,
    SCORING,
    Rules,
    copy,
    count,
    each,
    flag,
    idle,
    number,
    only,
    positive,
    read,
    section,
    text,
    whole,
)
from treadle.importers.translation import (
    ConfigFormat,
    ImportedTable,
    Original,
    Translation,
    plain_name,
)

_GRID = ("lr", "beta1", "beta2")
_RUN_ID = re.compile(r"b1-([\d.e-]+)-b2-([\d.e-]+)-lr-([\d.e-]+)-s(\d+)")
_FEWEST_TOKENS_PER_DOCUMENT = 400  # C4's English documents have about 540.
_HISTORY = "it records what the original campaign did"
_FROM_GRID = "the grid replaces it"
_SLURM_FLAGS = {"account": "--account", "partition": "--partition"}

_BASE: Rules = {
    "model.width": copy(count, "model.width"),
    "model.layers": copy(count, "model.layers"),
    "model.heads": copy(count, "model.heads"),
    "model.ffn_width": copy(count, "model.ffn"),
    "model.vocab_size": copy(count, "model.vocab_size"),
    "model.rope_theta": copy(positive, "model.rope_theta"),
    "model.norm_eps": copy(positive, "model.norm_eps"),
    "model.init_std": copy(positive, "model.init.std"),
    "model.context_length": copy(count, "data.seq_len"),
    "data.dataset": read(text),
    "data.revision": read(text),
    "data.tokenizer": read(text),
    "data.tokenizer_revision": read(text, unused="the tokenizer is not on the hub"),
    "data.prepare_train_tokens": read(count),
    "data.prepare_validation_tokens": only(count, reason="the whole split validates"),
    **idle(ORDER, "shuffle_seed shuffle_buffer shard_tokens shuffle_group_size", "data."),
    **idle(LOADER, "cache_dir tokenize_batch_size prepare_workers prefetch", "data."),
    **idle(_FROM_GRID, "optimizer.lr optimizer.beta1 optimizer.beta2 runtime.seed"),
    "optimizer.eps": copy(positive, "optimizer.eps"),
    "optimizer.weight_decay": copy(number, "optimizer.weight_decay"),
    "optimizer.grad_clip": copy(positive, "optimizer.clip"),
    "lr_schedule.name": only(text, "wsd", reason="horizons share the plateau of a `wsd` schedule"),
    "lr_schedule.warmup_steps": copy(whole, "schedule.warmup_steps"),
    "lr_schedule.decay_fraction": copy(number, "schedule.decay_fraction"),
    "training.epoch_tokens_per_parameters": copy(positive, "branch_every.tokens_per_parameter"),
    "training.batch_tokens": read(count),
    "training.log_every": copy(count, "logging.every"),
    **idle("the horizons replace it", "training.tokens_per_parameters"),
    **idle(LAYOUT, "training.micro_batch_size runtime.device runtime.cpu_threads"),
    **idle(SAVING, "checkpoint_policy checkpoint_epochs save_epoch_training_state", "training."),
    "evaluation.subset_blocks": copy(count, "eval.max_rows"),
    **idle(SCORING, "evaluation.batch_size evaluation.seed"),
    "runtime.amp": read(flag, True),
    "runtime.compile": copy(flag, "train.compile"),
    **idle(
        KERNELS,
        "deterministic compile_mode sdpa_backend attention_backend fused_optimizer",
        "runtime.",
    ),
    **idle(OUTPUT, "runtime.output_dir"),
    "decentralized.num_models": copy(count, "gossip.workers"),
    "decentralized.topology": copy(text, "gossip.topology"),
    "decentralized.scheme": copy(text, "gossip.scheme"),
    "decentralized.adaptive_consensus.start_frac": copy(
        number, "gossip.adaptive_consensus.start_fraction"
    ),
    "decentralized.adaptive_consensus.p": copy(number, "gossip.adaptive_consensus.power"),
}
_DEFINITION: Rules = {
    **{f"base.{key}": rule for key, rule in _BASE.items()},
    "version": only(whole, 1, reason="the definition's version is 1"),
    **{f"grid.{key}": read(each(number)) for key in _GRID},
    "grid.seeds": copy(each(whole), "seeds"),
    "horizons": read(each(section)),
    "pilot": read(text),
    "max_concurrent": copy(count, "jobs"),
    "storage_guard_bytes": read(whole),
    "job_workspace_bytes": read(whole),
    "retention": read(text),
    "selection": only(
        text, "mean-three-seed-full-validation", reason="the mean loss over the seeds decides"
    ),
    "evaluation_model": only(
        text,
        "arithmetic-parameter-average-of-eight-workers",
        reason="the mean of the workers is evaluated",
    ),
    "horizon_accounting": only(
        text,
        "global-training-tokens-per-single-model-parameter-count",
        reason="a horizon counts all workers' tokens and one worker's parameters",
    ),
    **{
        key: read(text, unused="Slurm's settings are flags of `campaign run`")
        for key in (*_SLURM_FLAGS, "gpu", "walltime_hours")
    },
    **idle("the disk guard alone limits what is open", "max_open_configurations"),
    **idle(_HISTORY, "code cache_identity validation_tokens"),
}
RULES: Rules = {
    **{f"definition.{key}": rule for key, rule in _DEFINITION.items()},
    **idle(_HISTORY, "identity manifestSha256 manifestPath completedAt retention attempts"),
}
_TOP: Rules = {"campaigns": read(section), "runs": read(section, {}), **idle(_HISTORY, "audit")}


def _recognises(values: Any) -> bool:
    return isinstance(values, dict) and {"campaigns", "runs"} <= set(values)


def _translate(original: Original) -> list[Translation]:
    """The record's campaigns. `runs` is large, so it is read as one value and not as keys."""
    values = dict(original.values)
    top = Translation(original, values | {"campaigns": None, "runs": None}, _TOP, kind=None)
    if not isinstance(values["runs"], dict) or not isinstance(values["campaigns"], dict):
        raise top.error("campaigns and runs", "should be sections")
    top.put("the replay tables", True, "runs")
    top.put("the campaign files", True, "campaigns")
    jobs = []
    for name, campaign in values["campaigns"].items():
        if not isinstance(campaign, dict):
            raise top.error(f"campaigns.{name}", "should be a section")
        job = Translation(original, campaign, RULES, "campaign", prefix=f"campaigns.{name}.")
        job.name = plain_name(str(name))
        for part in (_recipe, _search, _data, _operations):
            part(job)
        job.table = _results(top, values["runs"], campaign.get("identity"))
        jobs.append(job)
    if not jobs or len({job.name for job in jobs}) < len(jobs):
        raise top.error("campaigns", "should hold at least one, each with a name of its own")
    return [*jobs, top]


def _recipe(job: Translation) -> None:
    key = "definition.base.training.batch_tokens"
    rows, rest = divmod(job.need(key), job.need("definition.base.model.context_length"))
    if rest:
        raise job.error(key, "should be a multiple of context_length")
    job.put("train.batch_size", rows, key)
    key = "definition.base.runtime.amp"
    job.put("train.precision", "bf16" if job[key] else "fp32", key)
    job.put("train.max_bad_steps", 1)
    job.put("model.tie_embeddings", True)
    job.put("optimizer.name", "adamw")
    job.put("schedule.name", "wsd", "definition.base.lr_schedule.name")
    job.put("schedule.reaches_zero", True)


def _run_settings(job: Translation, key: str, run_id: Any) -> list[Any]:
    """A run's learning rate, betas and seed."""
    if (match := _RUN_ID.fullmatch(str(run_id)[:200])) is None:
        raise job.error(key, "should name a run, such as b1-0.9-b2-0.98-lr-0.004-s42")
    return [*(job.read(key, match[group], number) for group in (3, 1, 2)), int(match[4])]


def _search(job: Translation) -> None:
    keys = [f"definition.grid.{key}" for key in _GRID]
    axes = [f"optimizer.{key}" for key in _GRID]
    job.put("grid", {axis: job.need(key) for axis, key in zip(axes, keys, strict=True)}, *keys)
    key = "definition.horizons"
    lengths = [job.read(key, one.get("horizon"), positive) for one in job.need(key)]
    job.put("horizons.tokens_per_parameter", lengths, key)
    job.put("policy", "lr_ceiling")
    job.note(
        "policy",
        "The record does not state its policy. Assumed, as its runs show: a rate above the "
        "winner's is dropped for good. `race` is cheaper.",
    )
    if job[key := "definition.pilot"]:
        job.put("pilot", dict(zip(axes, _run_settings(job, key, job[key]), strict=False)), key)
    first = job[key := "definition.horizons"][0]
    if first.get("steps") and first.get("epochs"):
        steps, epochs = (job.read(key, first[name], count) for name in ("steps", "epochs"))
        job.put("eval.every", max(1, round(Fraction(steps, epochs))), key)


def _data(job: Translation) -> None:
    dataset, revision, tokenizer, commit, prepared = (
        f"definition.base.data.{key}"
        for key in (
            "dataset",
            "revision",
            "tokenizer",
            "tokenizer_revision",
            "prepare_train_tokens",
        )
    )
    for target, split in (("data.sources.train", "train"), ("data.validation", "validation")):
        job.put(f"{target}.hub", job.need(dataset), dataset)
        job.put(f"{target}.config", "en" if job[dataset] == "allenai/c4" else None)
        job.put(f"{target}.split", split)
        job.put(f"{target}.revision", job[revision], revision)
    key = "definition.horizons"
    tokens = job[prepared] or max(job.read(key, one.get("tokens", 1), count) for one in job[key])
    millions = math.ceil(tokens / _FEWEST_TOKENS_PER_DOCUMENT / 1e6)
    job.put("data.sources.train.limit", millions * 10**6, prepared)
    job.note(
        "data.sources.train.limit",
        "Assumed: this many documents last the longest horizon, so the rest is not downloaded.",
    )
    job.put("tokenizer", job.places.path_or_hub_id(job.need(tokenizer)), tokenizer)
    if job.settings["tokenizer"] == job[tokenizer]:
        job.put("tokenizer_revision", job[commit], commit)


def _operations(job: Translation) -> None:
    for theirs, ours in (("storage_guard", "reserve"), ("job_workspace", "job")):
        key = f"definition.{theirs}_bytes"
        job.put(f"disk.{ours}_gib", job[key] and job[key] / 2**30, key)
    job.put("retention", "contenders", "definition.retention")
    flags = [
        f"{flag} {job[f'definition.{key}']}"
        for key, flag in _SLURM_FLAGS.items()
        if job[f"definition.{key}"]
    ]
    if flags:
        gpu, hours = job["definition.gpu"], job["definition.walltime_hours"]
        job.note(
            "jobs",
            f"The original ran with --slurm {' '.join(flags)}, each job on {gpu} for up to "
            f"{hours} hours.",
        )


def _results(top: Translation, runs: dict[str, Any], identity: Any) -> ImportedTable:
    rows = []
    for name, run in runs.items():
        key = f"runs.{name}.receipt"
        receipt = run.get("receipt") if isinstance(run, dict) else None
        if not isinstance(receipt, dict):
            raise top.error(key, "this section is required")
        if receipt.get("campaign_identity") == identity:
            horizon = top.read(f"{key}.horizon", receipt.get("horizon"), positive)
            loss = top.read(f"{key}.loss", receipt.get("loss"), number)
            settings = _run_settings(top, f"{key}.run_id", receipt.get("run_id"))
            rows.append([*settings, f"{horizon:g}", loss])
    return ImportedTable(
        [*(f"optimizer.{key}" for key in _GRID), "seed", "horizon", "val_loss"], rows
    )


CAMPAIGN_RECORD = ConfigFormat("campaign record", _recognises, _translate)
