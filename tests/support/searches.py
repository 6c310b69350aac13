"""A mixture search that ends in seconds."""

import json
import random

from support.corpora import write_jsonl
from treadle.recipe.overrides import apply_overrides

ALPHABETS = {"low": "abcd", "v1.<script>": "WXYZ", "=SUM(A1)": "0123", "$(id)": "+-*/"}


def documents(source, count, seed):
    rng = random.Random(f"{source} {seed}")
    return ["".join(rng.choices(ALPHABETS[source], k=200)) for _ in range(count)]


def write_search(folder, overrides=None, **changes):
    """Four alphabets, and targets in the first two."""
    for number, name in enumerate(ALPHABETS):
        if not (path := folder / f"pool {number}.jsonl").exists():
            write_jsonl(path, documents(name, 50 * (number + 1), 0))
    write_jsonl(folder / "low.jsonl", documents("low", 4, 1))
    write_jsonl(folder / "up.jsonl", documents("v1.<script>", 4, 1))
    recipe = {
        "model": {"width": 16, "layers": 1, "heads": 2, "ffn": 32},
        "data": {
            "seq_len": 32,
            "validation_fraction": 0,
            "sources": {name: f"pool {at}.jsonl" for at, name in enumerate(ALPHABETS)},
        },
        "train": {"steps": 20, "batch_size": 8, "precision": "fp32", "compile": False},
        "optimizer": {"name": "adamw", "lr": 0.02},
    }
    values = {
        "recipe": apply_overrides(recipe, overrides or {}),
        "targets": {"low": {"text": "low.jsonl", "weight": 2}, "up": "up.jsonl"},
        "budget": "100K",
        "rounds": [8, 2],
        "confirm": {"seeds": [1, 2]},
        "jobs": 1,
    }
    path = folder / "search.yaml"
    path.write_text(json.dumps(values | changes))
    return path
