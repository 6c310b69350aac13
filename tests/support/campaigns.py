"""Campaign files for tests."""

from support.tiny import tiny_recipe
from treadle.recipe.yaml_files import dump_yaml

RECORDED_RATES = {"sync": [0.008, 0.006, 0.004, 0.003, 0.002]}
RECORDED_RATES["gossip"] = [0.01, *RECORDED_RATES["sync"]]


def write_campaign(path, **keys):
    path.write_text(dump_yaml(keys), encoding="utf-8")
    return path


def recorded_campaign(folder, method, **keys):
    """One of the two campaigns of WangZesen/tiny-llm. Its data is not there, nor needed."""
    recipe = {
        "model": {"width": 320, "layers": 8, "heads": 5, "ffn": 896, "vocab_size": 32000},
        "tokenizer": "TinyLlama/TinyLlama-1.1B-intermediate-step-1431k-3T",
        "data": {"seq_len": 1024, "sources": {"c4": "absent"}},
        "train": {"batch_size": 128},
        "optimizer": {"name": "adamw"},
        "schedule": {"warmup_steps": 312, "decay_fraction": 0.1},
        "gossip": {"workers": 8} if method == "gossip" else None,
    }
    values = {
        "recipe": recipe,
        "grid": {
            "optimizer.lr": RECORDED_RATES[method],
            "optimizer.beta1": [0.9, 0.95],
            "optimizer.beta2": [0.9, 0.98, 0.999],
        },
        "seeds": [42, 43, 44],
        "horizons": {"tokens_per_parameter": [20, 40, 80, 120, 160]},
        "branch_every": {"tokens_per_parameter": 0.5},
        "policy": "lr_ceiling",
    }
    return write_campaign(folder / f"{method}.yaml", **values | keys)


def tiny_campaign(folder, overrides=(), **keys):
    """Two rates, one seed, and horizons of 10 and 20 steps."""
    (folder / "base.yaml").write_text(tiny_recipe(folder, overrides).to_yaml(), encoding="utf-8")
    values = {
        "recipe": "base.yaml",
        "grid": {"optimizer.lr": [1e-3, 1e-2]},
        "seeds": [1],
        "horizons": {"steps": [10, 20]},
        "jobs": 1,
        "disk": {"reserve_gib": 0},
    }
    return write_campaign(folder / "campaign.yaml", **values | keys)
