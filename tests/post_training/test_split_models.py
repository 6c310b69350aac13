"""Every objective, and compiling, with rows and experts both split over two ranks."""

import pytest

import treadle
from support.pairs import post_recipe, write_pairs
from support.questions import write_jsonl
from support.runs import assert_same_training, train_on_ranks
from support.tiny import tiny_recipe


@pytest.mark.acceptance
def test_two_ranks_learn_what_one_does(tmp_path):
    sparse = {"model.experts": {"count": 4, "active": 2}, "train.steps": 3}
    for seed, name in enumerate(("model", "teacher")):
        treadle.train(tiny_recipe(tmp_path, sparse | {"seed": seed}), tmp_path / name)
    prompts = write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": f"{n} the"} for n in range(40)])
    pairs, text = write_pairs(tmp_path / "pairs.jsonl", 40), tmp_path / "corpus.jsonl"
    grpo = {"rewards": {"pattern": {"regex": "[a-m]"}}, "group_size": 4, "max_tokens": 5}
    short = ["train.steps=2", "train.micro_batch_size=2", "data.validation_fraction=0.1"]
    recipes = {
        objective["name"]: post_recipe(tmp_path / "model", file, objective, short)
        for file, objective in (
            (pairs, {"name": "dpo"}),
            (text, {"name": "distill", "teacher": str(tmp_path / "teacher")}),
            (prompts, {"name": "grpo", "beta": 0.1} | grpo),
        )
    }
    recipes["compiled"] = tiny_recipe(tmp_path, sparse | {"data.document_masking": True})
    jobs = []
    for name, recipe in recipes.items():
        treadle.train(recipe, tmp_path / f"{name}, alone")
        changes = ["parallel.context=2", "parallel.expert=2"]
        changes += ["train.compile=true", "train.recompute_every=2"] * (name == "compiled")
        jobs.append((recipe.with_overrides(changes), tmp_path / name))
    train_on_ranks(2, jobs)
    for name in recipes:
        assert_same_training(tmp_path / name, tmp_path / f"{name}, alone")
