"""Plug-ins as people write PyTorch: with random numbers, assignments, tensors and mistakes."""

import pytest
import torch

import treadle
from support.plugins import write_plugin
from support.runs import assert_identical, metrics
from support.tiny import tiny_recipe

HABITS = """
import torch

@treadle.offer("dropout")
class Dropout(treadle.Block):
    def forward(self, x, *context):
        return torch.nn.functional.dropout(super().forward(x, *context), 0.5, self.training)

@treadle.offer("noisy")
class Noisy(treadle.Optimizer):
    def update(self, p):
        p.weight -= p.lr * p.grad
        p.weight = p.weight + 1e-3 * p.own(torch.randn(p.spec.size))

@treadle.offer("draw")
class Draw(treadle.Hook):
    def on_start(self, run):
        self.first = torch.rand(())

    def on_step(self, report):
        report.metrics |= {"first": self.first, "draw": torch.rand(()).numpy()}

@treadle.offer("no_mlp")
class NoMlp(treadle.Block):
    def forward(self, x, *context):
        return x + self.self_attn(self.input_layernorm(x).to(self.dtype), *context)

@treadle.offer("unsummed")
class Unsummed(treadle.Objective):
    def loss(self, output):
        return -output.log_probs()

@treadle.offer("factored")
class Factored(treadle.Optimizer):
    state_names = ("rows",)

    def update(self, p):
        p.state["rows"] = p.grad.mean(dim=-1)
"""
RANDOM = ["model.block.name=dropout", "optimizer.name=noisy", "hooks.draw={}", "train.steps=3"]


@pytest.fixture(autouse=True)
def _habits(tmp_path, _no_plugin_outlives_a_test):
    treadle.load_plugin(write_plugin(tmp_path / "habits.py", HABITS))


def test_random_numbers_repeat_on_resume_and_in_recomputation_and_spare_validation(tmp_path):
    recipe = tiny_recipe(tmp_path, RANDOM)
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    with torch.random.fork_rng([]):
        result = treadle.train(recipe, whole)
        torch.manual_seed(1)
        treadle.train(recipe, parts, stop_at=1)
        treadle.train(recipe.with_overrides(["train.recompute_every=1"]), parts)
    assert_identical(whole, parts)
    for name in ("first", "draw"):
        assert metrics(whole, name) == metrics(parts, name)
    assert len(set(metrics(whole, "draw"))) == 3

    # The usual block is this one without its dropout.
    values = tiny_recipe(tmp_path, ["train.steps=1"]).to_dict() | {"model": {"from": str(whole)}}
    source = '@treadle.offer("usual")\nclass Usual(treadle.Block): ...'
    treadle.load_plugin(write_plugin(tmp_path / "usual.py", source))
    usual = treadle.Recipe.from_dict(values, ["model.block.name=usual", "seed=1", "hooks.draw={}"])
    assert treadle.train(usual, tmp_path / "usual").initial_val_loss == pytest.approx(
        result.val_loss, abs=1e-5
    )
    assert metrics(tmp_path / "usual", "draw")[0] != metrics(whole, "draw")[0]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.block.name=no_mlp", "drop it from its block's `table`"),
        ("objective.name=unsummed", "Return `output.sum`"),
        ("optimizer.name=factored", "changed the shape"),
    ],
)
def test_a_mistake_is_named(tmp_path, override, message):
    with pytest.raises(treadle.InputError, match=message):
        treadle.train(tiny_recipe(tmp_path, [override]), tmp_path / "run")
