"""Hooks: the model, state that checkpoints keep, and stopping."""

import math

import pytest
import torch

import treadle
from support.plugins import write_plugin, write_recipe
from support.runs import assert_identical, metrics, tensors
from support.tiny import tiny_recipe
from treadle.run_folder import RunFolder

COUNTDOWN = """
@treadle.offer("countdown")
class Countdown(treadle.Hook):
    class Options(treadle.Options):
        steps: int

    def on_start(self, run):
        self.left, self.is_last_rank = self.options.steps, run.rank == run.world_size - 1

    def on_step(self, report):
        self.left -= 1
        if self.left == 0 and self.is_last_rank:
            report.stop_reason = "counted down"

    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, state):
        self.left = state["left"]
"""


def test_one_ranks_hook_finishes_the_run_on_all_after_a_resume(cli, tmp_path):
    plugin, run = write_plugin(tmp_path / "countdown.py", COUNTDOWN), tmp_path / "run"
    recipe = write_recipe(tiny_recipe(tmp_path, ["logging.every=100"]), tmp_path)
    train = ("train", recipe, "hooks.countdown.steps=5", "--plugin", plugin, "--out", run, "--json")
    assert "Did you mean 'steps'" in cli(*train, "hooks.countdown.step=1").err
    assert cli(*train, "--stop-at", 2).code == 75
    ended = {"status": "finished", "steps": 5, "model_step": 5, "reason": "counted down"}
    assert cli(*train, "--nproc", 2).json.items() >= ended.items()
    assert metrics(run, "step") == [2, 5]
    RunFolder(run).result.unlink()  # As after a kill that follows the last checkpoint.
    assert cli(*train).json.items() >= ended.items()


class Shrink(treadle.Hook):
    def __init__(self, state):
        self.state = state

    def on_start(self, run):
        self.model = run.model

    @torch.no_grad()
    def on_step(self, report):
        self.state["factor"] *= 0.5
        self.model.model.norm.weight.fill_(self.state["factor"])

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_a_callers_hook_has_the_model_and_its_state(tmp_path):
    recipe = tiny_recipe(tmp_path, ["train.steps=4"])
    treadle.train(recipe, tmp_path / "whole", hooks=[Shrink({"factor": 1})])
    first, second = Shrink({"factor": 1, "best": math.inf}), Shrink({"factor": 1})
    treadle.train(recipe, tmp_path / "run", hooks=[first], stop_at=2)
    treadle.train(recipe, tmp_path / "run", hooks=[second])
    assert second.state == {"factor": 1 / 16, "best": math.inf}
    assert set(tensors(tmp_path / "run")["0/weights/model.norm.weight"].tolist()) == {1 / 16}
    assert_identical(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize("value", [torch.ones(1), {1: 2}, (1, 2)])
def test_state_that_would_not_come_back_is_refused_before_the_first_step(tmp_path, value):
    with pytest.raises(treadle.InputError, match="may hold only"):
        treadle.train(tiny_recipe(tmp_path), tmp_path / "run", hooks=[Shrink({"factor": value})])
    assert metrics(tmp_path / "run", "loss") == []
