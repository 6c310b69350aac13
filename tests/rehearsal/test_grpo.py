"""GRPO on the stand-in driver, where every token that is drawn is 0."""

import pytest

from support import questions
from support.models import write_tiny_model
from treadle.run_folder import RunFolder


@pytest.mark.parametrize("more", [["objective.beta=0.1"], ["lora.rank=4", "lora.base=nf4"]])
def test_grpo_writes_and_trains_on_the_device(tmp_path, cli, more):
    model = write_tiny_model(tmp_path / "model")
    sums = questions.write_csv(tmp_path / "sums.csv", questions.sums(20))
    keys = ["objective.name=grpo", "objective.max_tokens=4", "train.steps=2", "train.compile=false"]
    outcome = cli("finetune", model, sums, *keys, *more, "--out", tmp_path / "run")
    assert outcome.code == 0, outcome.err
    folder = RunFolder(tmp_path / "run")
    assert folder.read_result().hardware["device"] == "cuda"
    assert len(folder.rollouts(2).read_text().splitlines()) == 64
