"""Files of pairs, and recipes that post-train tiny models."""

import random

import torch

from support.questions import write_jsonl
from support.runs import tensors
from support.tiny import WORDS
from treadle.recipe.schema import Recipe


def text_pairs(count, seed=0):
    """Prompts and answers of many lengths."""
    rng = random.Random(seed)

    def words(most):
        return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))

    return [
        {"prompt": f"{n} {words(5)}:", "chosen": f" {words(8)}.", "rejected": f" {words(8)}!"}
        for n in range(count)
    ]


def write_pairs(path, count):
    return write_jsonl(path, text_pairs(count))


def post_recipe(model, file, objective, overrides=()):
    values = {
        "model": {"from": str(model)},
        "objective": objective,
        "data": {"seq_len": 96, "sources": {"rows": str(file)}, "validation_fraction": 0},
        "train": {"steps": 1, "batch_size": 5, "precision": "fp32", "kernels": "plain"},
        "optimizer": {"name": "adamw", "lr": 1e-3, "beta1": 0.5, "clip": None},
        "schedule": {"name": "constant", "warmup_steps": 0},
        "logging": {"every": 1, "samples": 0, "report": False},
    }
    return Recipe.from_dict(values, overrides)


def first_gradients(run):
    """Those of step 1, by name: with a `beta1` of 0.5, AdamW's first moment is half of them."""
    stored = tensors(run, 1).items()
    return {key.split("/")[-1]: 2 * moment for key, moment in stored if "/exp_avg/" in key}


def assert_same_gradients(ours, theirs, tolerance=1e-5):
    assert ours.keys() == theirs.keys()
    errors = {name: float(torch.dist(ours[name], g) / g.norm()) for name, g in theirs.items()}
    assert max(errors.values()) < tolerance, errors
