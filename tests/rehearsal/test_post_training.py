"""DPO and distillation on the stand-in driver."""

import pytest
from sitecustomize import waits

import treadle
from support.models import write_tiny_model
from support.pairs import post_recipe, write_pairs
from support.questions import sums, write_csv

ON_GPU = ["train.precision=auto", "train.kernels=auto", "train.steps=8", "logging.every=100"]


@pytest.mark.cards(80)
@pytest.mark.parametrize("job", ["dpo", "dpo with lora", "distill"])
def test_the_host_does_not_wait_for_a_second_model(tmp_path, job):
    class Count(treadle.Hook):
        so_far = []

        def on_step(self, report):
            self.so_far.append(waits())

    base = write_tiny_model(tmp_path / "base", shape={"head_dim": 64})
    file, objective = write_pairs(tmp_path / "pairs.jsonl", 30), {"name": "dpo"}
    if job == "distill":
        file = write_csv(tmp_path / "sums.csv", sums(30))
        objective = {"name": "distill", "teacher": str(base), "beta": 0.5, "cross_entropy": 0.1}
    overrides = [*ON_GPU, "data.validation_fraction=0.1", *["lora.rank=4"] * ("lora" in job)]
    recipe = post_recipe(base, file, objective, overrides)
    result = treadle.train(recipe, tmp_path / "run", hooks=[Count()])
    assert (result.status, result.hardware["device"]) == ("finished", "cuda")
    assert Count.so_far[2] == Count.so_far[6] < Count.so_far[-1]
