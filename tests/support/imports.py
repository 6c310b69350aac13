"""Small files in other trainers' formats, the reference jobs, and ways of pasting them."""

import json
from contextlib import contextmanager

from support.paths import reference
from treadle.importers.detect import read_recipe
from treadle.optim.timeline import Timeline
from treadle.recipe.overrides import apply_overrides
from treadle.recipe.yaml_files import dump_yaml

ORIGINALS = {
    "continued": "continued-pretraining/config.json",
    "qa": "qa-finetuning/config.json",
    "low-bit": "low-bit-pretraining/config.yaml",
    "search": "mixture-search/candidates.json",
    "campaign": "tuning-campaign/record.json",
}
LINGUA = {
    "dump_dir": "/out",
    "steps": 200,
    "optim": {"lr": 0.002, "warmup": 20, "lr_min_ratio": 0.05},
    "model": {"dim": 96, "n_layers": 2, "n_heads": 4, "vocab_size": 320, "multiple_of": 32},
    "distributed": {"dp_shard": 2, "dp_replicate": 3, "compile": False},
    "data": {
        "root_dir": "/corpora",
        "sources": {"web": 3.0, "code": 1.0},
        "batch_size": 4,
        "seq_len": 64,
        "tokenizer": {"name": "sp", "path": "/tokenizers/a b.model"},
    },
}
OLMO = {
    "run_name": "small",
    "seed": 7,
    "model": {
        "d_model": 64,
        "n_layers": 2,
        "n_heads": 4,
        "mlp_ratio": 6,
        "max_sequence_length": 32,
        "rope": True,
        "layer_norm_type": "rms",
        "include_bias": False,
        "init_fn": "mitchell",
        "attention_dropout": 0.0,
        "residual_dropout": 0.0,
        "embedding_dropout": 0.0,
        "vocab_size": 257,
        "embedding_size": 320,
        "eos_token_id": 256,
    },
    "optimizer": {"name": "adamw", "learning_rate": 0.001, "betas": [0.9, 0.99]},
    "scheduler": {"t_warmup": 10, "alpha_f": 0.2},
    "data": {"paths": ["/tokens/a.npy", "/tokens/b.npy"], "drop_last": True},
    "tokenizer": {"identifier": "/tokens/tokenizer.json"},
    "max_duration": 100,
    "global_train_batch_size": 8,
    "precision": "amp_bf16",
}
TRAINING_ARGUMENTS = {
    "model_name_or_path": "/models/base",
    "train_file": "/data/faq.csv",
    "output_dir": "out",
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 4,
    "learning_rate": 0.0003,
    "max_steps": 50,
    "report_to": ["tensorboard"],
}
CANDIDATES = [
    {
        "candidate_id": f"n{number}",
        "mixture_ratio": {"1": share, "10": 0.0, "2": 1 - share},
        "pretrained_model_path": "/models/proxy",
        "train_iters": 40,
        "global_batch_size": 4,
        "seq_len": 16,
        "train_tokens": 2560,
        "lr": "1e-3",
        "min_lr": "1e-4",
        "lr_decay_style": "cosine",
        "lr_warmup_iters": 4,
    }
    for number, share in enumerate((0.125, 0.25, 0.5, 0.75, 1.0), 1)
]
SAMPLES = {"lingua": LINGUA, "olmo": OLMO, "arguments": TRAINING_ARGUMENTS}


def original(job):
    return reference(f"jobs/{ORIGINALS[job]}")


def write_config(folder, values, changes=None, name="config.json"):
    """`changes` are dotted keys of the file's own format."""
    values = apply_overrides(values, changes) if changes else values
    text = json.dumps(values, indent=2) if name.endswith(".json") else dump_yaml(values)
    (folder / name).write_text(text, encoding="utf-8")
    return folder / name


def imported(folder, values, changes=None, overrides=()):
    return read_recipe(write_config(folder, values, changes), overrides)


def rates(recipe):
    """That of every update, from the first."""
    timeline = Timeline(recipe, recipe.train.steps)
    return [timeline.at(step).lr for step in range(1, recipe.train.steps + 1)]


def in_bars(text, strip=False):
    return "".join(f"| {line.strip() if strip else line} |\n" for line in text.splitlines())


PASTES = {
    "one line": lambda text: " ".join(text.split()),
    "spaces for line breaks": lambda text: text.replace("\n", " "),
    "bars": in_bars,
    "bars without indentation": lambda text: in_bars(text, strip=True) + "|\n|\n",
    "table": lambda text: in_bars(text).replace("\n", "\n| --- |\n", 1),
    "table on one line": lambda text: in_bars(text, strip=True).replace("\n", " "),
    "fence": lambda text: f"Here is my config:\n\n```yaml\n{text}\n```\nThanks!\n",
    "fence on one line": lambda text: f"```yaml {' '.join(text.split())} ```",
    "bars in a fence": lambda text: f"~~~\n{in_bars(text)}~~~\n",
    "indented": lambda text: "".join(f"    {line}\r\n" for line in text.splitlines()),
    "web page": lambda text: "\ufeff" + text.replace("  ", "\xa0 "),
}


@contextmanager
def offline_wandb(monkeypatch, folder):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(folder / name))
    try:
        yield
    finally:
        wandb.teardown()
