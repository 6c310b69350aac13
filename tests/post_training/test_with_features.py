"""The objectives' table in docs/combinations.md: each cell is trained, or refused as it says."""

import re

import pytest

import treadle
from support.models import write_tiny_model
from support.pairs import post_recipe
from support.paths import ROOT
from support.runs import assert_same_training, metrics, train_on_ranks

PAGE = (ROOT / "docs/combinations.md").read_text(encoding="utf-8").split("## ")[1]
_HEAD, *_ROWS = (line.strip("| ").split(" | ") for line in PAGE.splitlines() if line[:2] == "| ")
TABLE = {re.match(r"\[(\w+)", n)[1]: dict(zip(_HEAD, row, strict=True)) for n, *row in _ROWS}
TRAINING = {
    "LoRA": {"lora.rank": 2, "lora.base": "nf4", "train.recompute_every": 1},
    "levels": {"quantize.levels": 17},
    "float8": {"float8.recipe": "rowwise_with_gw_hp"},
    "Muon": {"optimizer.name": "muon"},
    "stages": {"stages": [{"from_step": 2, "batch_size": 4}]},
    "average": {"train.average.last": 2},
    "experts": {},
    "z_loss": {"train.z_loss": 1.0},
    "gossip": {"gossip.workers": 3},
    "DiLoCo": {"diloco.workers": 3},
}
EXECUTION = {
    **{
        key: {f"parallel.{key}": 2} for key in ("replicate", "shard", "tensor", "context", "expert")
    },
    "offload": {"parallel.cpu_offload": True},
    "compile": {"train.compile": True},
}
RUNS = [
    "LoRA experts context expert",
    "levels float8 replicate offload",
    "Muon stages average shard",
    "tensor",
]


def recipe_with(root, name, features):
    rewards = {"pattern": {"regex": "[a-m]"}}
    file, keys = {
        "dpo": ("pairs30", {}),
        "distill": ("answers30", {"teacher": str(root / "other")}),
        "grpo": ("answers30", {"rewards": rewards, "group_size": 3, "max_tokens": 4, "beta": 0.1}),
    }[name]
    changes = {"train.steps": 2, "train.batch_size": 3, "data.validation_fraction": 0.1}
    for feature in features:
        changes |= (TRAINING | EXECUTION)[feature]
    model = root / ("sparse" if "experts" in features else "model")
    return post_recipe(model, root / f"{file}.jsonl", {"name": name} | keys, changes)


@pytest.mark.parametrize("name", TABLE)
def test_each_cell_has_a_run_or_is_refused_with_the_pages_reason(root, name):
    for feature, cell in TABLE[name].items():
        if cell == "✓":
            assert feature in " ".join([*RUNS, "compile"]).split()
            continue
        reason = re.search(rf"^- {cell}: (.*)\.$", PAGE, re.MULTILINE)[1]
        with pytest.raises(treadle.RecipeError, match=f"(?i)does not combine with .*: {reason}"):
            recipe_with(root, name, [feature])


@pytest.mark.external
def test_two_processes_match_one(root, tmp_path):
    write_tiny_model(root / "sparse", shape={"experts": {"count": 4, "active": 2}})
    cases = {
        tmp_path / f"{name} {run}": (name, run.split())
        for name, cells in TABLE.items()
        for run in RUNS
        if all(cells[feature] == "✓" for feature in run.split())
    }
    train_on_ranks(2, [(recipe_with(root, *case), run, None) for run, case in cases.items()])
    for run, (name, features) in cases.items():
        alone = run.with_suffix(".alone")
        treadle.train(recipe_with(root, name, [f for f in features if f in TRAINING]), alone)
        tolerance = 0.05 if "levels" in features else 1e-4  # Rounding can move a value a level.
        for key in ("loss", "grad_norm", "val_loss"):
            expected = pytest.approx(metrics(alone, key), rel=tolerance, abs=tolerance)
            assert metrics(run, key) == expected, (run.name, key)


@pytest.mark.acceptance
@pytest.mark.parametrize("name", TABLE)
def test_compiled_matches_eager(root, tmp_path, name):
    treadle.train(recipe_with(root, name, []), tmp_path / "eager")
    treadle.train(recipe_with(root, name, ["compile"]), tmp_path / "compiled")
    assert_same_training(tmp_path / "compiled", tmp_path / "eager")
