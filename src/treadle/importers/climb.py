"""A list of CLIMB candidates with their Megatron settings, as a mixture search."""

import re
from typing import Any

from treadle.importers.places import entries
from treadle.importers.rules import (
    KERNELS,
    OUTPUT,
    Rules,
    copy,
    count,
    idle,
    number,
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
    ratio,
)
from treadle.sections.fields import parse_count

_BUDGET_KEY = re.compile(r"tokens_at_target_(\d{1,6}[mbt])")
_USUAL_BUDGET = 100 * 10**9
_OWN_FILES = "checkpoint_path mixture_script run_config train_data_path_args train_data_path_tsv"
_OWN_KEYS = ("candidate_id", "mixture_ratio", *_OWN_FILES.split())
_STYLES = {"cosine": "cosine", "linear": "linear", "constant": "constant"}

RULES: Rules = {
    "candidate_id": read(text),
    "mixture_ratio": read(section),
    "pretrained_model_path": read(text),
    "checkpoint_format": read(text, unused="treadle writes its own checkpoints"),
    "tokenizer_model": read(text),
    "dataset_cluster_root": read(text, "indexed/"),
    "dataset_repo": read(text, "the dataset", "the clusters are read from dataset_cluster_root"),
    "seq_len": copy(count, "data.seq_len"),
    "train_iters": copy(count, "train.steps"),
    "train_tokens": read(count, unused="it is the product of the steps, the batch and seq_len"),
    "global_batch_size": copy(count, "train.batch_size"),
    "micro_batch_size": copy(count, "train.micro_batch_size"),
    "lr": copy(positive, "optimizer.lr"),
    "min_lr": read(number, 0.0, "the learning rate is constant"),
    "lr_decay_style": read(text, "linear"),
    "lr_decay_iters": read(count),
    "lr_warmup_fraction": read(number),
    "lr_warmup_iters": read(whole, 0, "lr_warmup_fraction takes precedence"),
    **idle("the indexed clusters hold the same text", "jsonl_cluster_root"),
    **idle(OUTPUT, "checkpoint_path checkpoint_repo checkpoint_iteration"),
    **idle("it names a file that was generated from this record", _OWN_FILES.partition(" ")[2]),
    **idle(KERNELS, "transformer_impl use_flash_attn"),
}


def _recognises(values: Any) -> bool:
    first = values[0] if isinstance(values, list) and values else None
    return isinstance(first, dict) and "mixture_ratio" in first


def _translate(original: Original) -> list[Translation]:
    """The search. The first record gives the settings, and the others must agree with it."""
    records = original.values
    budget_keys = [key for key in map(str, records[0]) if _BUDGET_KEY.fullmatch(key)]
    job = Translation(original, records[0], RULES, "search")
    _check_agreement(job, records, [*_OWN_KEYS, *budget_keys])
    _candidates(job, records)
    for part in (_proxy, _schedule):
        part(job)
    stated = [parse_count(key.rpartition("_")[2]) for key in budget_keys]
    job.put("budget", max(stated, default=_USUAL_BUDGET), *budget_keys)
    job.note(
        "budget",
        f"{'The' if stated else 'Assumed: the'} final run's tokens. The chosen mixture repeats no "
        "source more than 4 times in them; for no cap, add `max_epochs: null`.",
    )
    job.put("targets", {name: {"task": name} for name in ("piqa", "arc_easy", "hellaswag")})
    job.note("targets", "Assumed from the CLIMB paper: the list holds neither targets nor scores.")
    job.put("rounds", [len(records), 32, 16])
    job.note(
        "rounds",
        "The list is the first round. Assumed: two more, as in the paper. Its predictor is "
        "`predictor: lightgbm`; the default Gaussian process does better on so few runs.",
    )
    return [job]


def _check_agreement(job: Translation, records: list[Any], own_keys: list[str]) -> None:
    def same(key: str, first: Any, other: Any) -> bool:
        if first == other or None in (first, other) or key not in RULES:
            return bool(first == other)
        return bool(job.read(key, first, RULES[key].kind) == job.read(key, other, RULES[key].kind))

    for position, record in enumerate(records, 1):
        if not isinstance(record, dict) or not record.get("mixture_ratio"):
            raise job.error(f"record {position}", "should be a candidate with a mixture_ratio")
        for key in (records[0] | record).keys() - own_keys:
            if not same(key, records[0].get(key), record.get(key)):
                job.refuse(str(key), f"record {position} differs, and proxies share one recipe")


def _candidates(job: Translation, records: list[dict[str, Any]]) -> None:
    mixtures = {}
    for position, record in enumerate(records, 1):
        key = f"record {position}: mixture_ratio"
        shares = job.read(key, record["mixture_ratio"], section)
        shares = {cluster: job.read(key, share, number) for cluster, share in shares.items()}
        if min(shares.values()) < 0 or not any(shares.values()):
            raise job.error(key, "should hold shares of 0 or more, and not only zeros")
        name = plain_name(str(record.get("candidate_id") or f"n{position}"))
        if name in mixtures:
            raise job.error(f"record {position}: candidate_id", f"{name} is given twice")
        mixtures[name] = shares
    named = {cluster for shares in mixtures.values() for cluster in shares}
    clusters = sorted(named, key=lambda cluster: (len(cluster), cluster))  # 2 before 10.
    names = [plain_name(f"cluster_{one}" if one.isdigit() else one) for one in clusters]
    rows = [
        [name, *(shares.get(one, 0.0) for one in clusters)] for name, shares in mixtures.items()
    ]
    job.table = ImportedTable(["name", *names], rows)
    job.put("candidates", "", "candidate_id", "mixture_ratio")
    root = job.places.path(job["dataset_cluster_root"])
    sources = {name: _cluster_path(root, one) for name, one in zip(names, clusters, strict=True)}
    job.put("data.sources", sources, "dataset_cluster_root")
    if not entries(root):
        job.note(
            "data.sources",
            f"The list names only the clusters' folder in {job['dataset_repo']}, so the names in "
            "it are assumed. Each is a folder, or the prefix of a .bin and an .idx file.",
        )


def _cluster_path(root: str, cluster: str) -> str | list[str]:
    """What lies under `root` and has the cluster's number as its first, or else a guess."""
    pattern = rf"\D*0*{cluster}(\D.*)?" if cluster.isdigit() else rf"{re.escape(cluster)}(\W.*)?"
    found = [str(path) for path in entries(root) if re.fullmatch(pattern, path.name)]
    found = [path for path in found if not path.endswith(".idx")]
    return (found[0] if len(found) == 1 else found) or f"{root}/{plain_name(cluster)}"


def _proxy(job: Translation) -> None:
    key = "pretrained_model_path"
    job.put("model.from", job.places.path(job.need(key)), key)
    job.note(
        "model.from",
        "Every proxy continues from these weights, whose shape the list does not state. treadle "
        "reads Megatron's torch_dist format, with the shape from the arguments that are saved in "
        "it. Random weights never stand in for them.",
    )
    if job["tokenizer_model"]:
        job.put("tokenizer", job.places.path_or_hub_id(job["tokenizer_model"]), "tokenizer_model")
    tokens = job.need("train_iters") * job.need("global_batch_size") * job.need("seq_len")
    if job["train_tokens"] not in (None, tokens):
        job.refuse("train_tokens", f"the steps, the batch and seq_len make {tokens}")
    assumed = {"name": "adamw", "beta1": 0.9, "beta2": 0.95, "weight_decay": 0.1, "clip": 1.0}
    job.settings |= {f"optimizer.{key}": value for key, value in assumed.items()}
    job.put("train.precision", "bf16")
    job.note(
        "optimizer.name",
        "The list states only the rate. The rest, and bf16, are assumed from NeMo Curator's CLIMB.",
    )


def _schedule(job: Translation) -> None:
    name = job.choose("lr_decay_style", _STYLES)
    job.put("schedule.name", name, "lr_decay_style")
    job.put("schedule.counts_from", 0)
    job.idle("it is the length of the run", "lr_decay_iters")
    if job["lr_decay_iters"] != job["train_iters"]:
        job.put("schedule.steps", job["lr_decay_iters"], "lr_decay_iters")
    if job.has("lr_warmup_fraction"):
        job.put("schedule.warmup_fraction", job["lr_warmup_fraction"], "lr_warmup_fraction")
    else:
        job.put("schedule.warmup_steps", job["lr_warmup_iters"], "lr_warmup_iters")
    if name != "constant":
        job.put("schedule.min_ratio", ratio(job["min_lr"], job.need("lr")), "min_lr")


CLIMB = ConfigFormat("CLIMB candidates", _recognises, _translate)
