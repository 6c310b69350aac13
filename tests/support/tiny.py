"""A corpus and a recipe that train in a fraction of a second."""

import json
import random

from treadle.recipe.schema import Recipe

WORDS = ["the", "a", "cat", "dog", "sat", "ran", "on", "under", "mat", "tree", "and", "slept"]


def write_corpus(path, documents=300, seed=0):
    rng = random.Random(seed)
    texts = (" ".join(rng.choices(WORDS, k=rng.randint(5, 40))) + "." for _ in range(documents))
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def tiny_recipe(folder, overrides=()):
    """A two-layer model on bytes. The corpus is written into `folder` unless it is there."""
    corpus = folder / "corpus.jsonl"
    if not corpus.exists():
        write_corpus(corpus)
    values = {
        "model": {"width": 32, "layers": 2, "heads": 4, "kv_heads": 2, "ffn": 64},
        "tokenizer": "bytes",
        "data": {"seq_len": 32, "sources": {"text": {"path": str(corpus)}}},
        "train": {"steps": 12, "batch_size": 4, "precision": "fp32", "compile": False},
        "optimizer": {"name": "adamw", "lr": 3e-3},
        "schedule": {"warmup_steps": 2},
        "logging": {"every": 1, "samples": 0, "report": False},
    }
    return Recipe.from_dict(values, overrides)
