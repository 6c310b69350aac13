"""A prompt begins as the model's training text did, in treadle and in transformers."""

import pytest
from transformers import AutoTokenizer

from support.questions import chat_tokenizer, sums, write_csv, write_model
from support.tiny import tiny_recipe
from treadle.evals.scorer import Scorer
from treadle.inference.loading import load
from treadle.planning.finetune import finetune_recipe
from treadle.training.run import train

TEXT = list(b"the cat")


def assert_prompts(run, expected):
    for model in (run, run / "checkpoints" / "step-1"):
        loaded = load(model)
        assert loaded.prompt_ids("the cat") == expected
        assert Scorer(loaded).encode(["the cat"]) == [expected]
    assert AutoTokenizer.from_pretrained(run / "model")("the cat")["input_ids"] == expected


def test_a_model_that_trained_with_bos_gets_one(tmp_path):
    train(tiny_recipe(tmp_path, ["train.steps=1", "data.bos=true"]), tmp_path / "run")
    assert_prompts(tmp_path / "run", [256, *TEXT])


def test_a_new_model_that_never_saw_bos_gets_none(tmp_path):
    chat_tokenizer(None).save(tmp_path / "tok")
    train(tiny_recipe(tmp_path, ["train.steps=1", f"tokenizer={tmp_path}/tok"]), tmp_path / "run")
    assert_prompts(tmp_path / "run", TEXT)


@pytest.mark.parametrize("data", ["text", "questions"])
def test_a_base_model_that_expects_bos_keeps_it(data, tmp_path):
    base = write_model(tmp_path / "base")
    quick = ["train.steps=1", "logging.report=false", "logging.samples=0"]
    if data == "text":
        recipe = tiny_recipe(tmp_path, [*quick, f"model={{from: {base}}}", "tokenizer=null"])
    else:
        recipe = finetune_recipe(str(base), str(write_csv(tmp_path / "qa.csv", sums(9))), quick)
    train(recipe, tmp_path / "run")
    assert_prompts(tmp_path / "run", [257, *TEXT])
