"""A learning rate and a weight decay for each kind of parameter."""

import pytest
import torch

import treadle
from support.plugins import LION
from support.reference import Reference
from support.runs import metrics, tensors
from support.tiny import tiny_recipe
from treadle.model.decoder import Decoder
from treadle.model.steps import StepSettings
from treadle.optim.optimizer import Optimizer
from treadle.parallel.layout import DeviceLayout
from treadle.parallel.sharding import locate_parts
from treadle.planning.preflight import preflight
from treadle.plugins.registry import own_plugins
from treadle.recipe import training
from treadle.recipe.model import Model

GROUPS = {
    "matrices": {"lr_factor": 0.5, "weight_decay": 2},
    "embedding": {"lr_factor": 4, "weight_decay": 0},
    "head": {"lr_factor": 2},
    "norms": {"weight_decay": 1},
}


@pytest.mark.parametrize(("name", "usual_decay"), [("adamw", 0.3), ("muon", 0)])
def test_a_run_matches_torchs_parameter_groups(tmp_path, monkeypatch, name, usual_decay):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)  # Keeps its Muon in fp32.
    settings = {"name": name, "lr": 3e-3, "weight_decay": usual_decay, "weight_decay_until": 0.5}
    settings |= {"groups": GROUPS, "momentum": 0.9 if name == "muon" else None}
    changes = {"optimizer": settings, "model.tie_embeddings": False}
    recipe = tiny_recipe(tmp_path, changes)
    treadle.train(recipe, tmp_path / "run", stop_at=4)
    treadle.train(recipe, tmp_path / "run")

    reference = Reference(recipe)
    model, losses = reference.model(), []
    rates = {"_proj": (0.5, 2), "embed": (4, 0), "lm_head": (2, usual_decay), "norm": (1, 1)}
    optimizers = {}
    for mark in rates:
        own = [p for key, p in model.named_parameters() if mark in key]
        optimizers[mark] = torch.optim.AdamW(own, betas=(0.9, 0.95))
        if (name, mark) == ("muon", "_proj"):
            optimizers[mark] = torch.optim.Muon(own, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    for step in range(1, 13):
        losses.append(reference.backward(model, reference.rows(step)))
        for mark, (factor, decay) in rates.items():
            lr = factor * reference.prepared.timeline.at(step).lr
            optimizers[mark].param_groups[0].update(lr=lr, weight_decay=decay * (step <= 6))
            optimizers[mark].step()
    assert metrics(tmp_path / "run", "loss") == pytest.approx(losses, abs=1e-5)
    stored = tensors(tmp_path / "run")
    for key, parameter in model.named_parameters():
        torch.testing.assert_close(stored[f"0/weights/{key}"], parameter.data, rtol=0, atol=3e-5)


@pytest.mark.parametrize("name", ["adamw", "muon"])
@pytest.mark.parametrize("lr", [None, torch.tensor(0.5)], ids=["host", "as in a graph"])
def test_experts_and_routers_follow_their_groups(name, lr):
    shape = Model(width=8, layers=1, ffn=8, experts={"count": 2, "active": 2}).shape(16)
    model = Decoder(shape)
    for parameter in model.parameters():
        parameter.data.fill_(1)
        parameter.grad = torch.zeros_like(parameter)
    parts = locate_parts(model, DeviceLayout(), 0)
    groups = {"matrices": {"lr_factor": 0.5}, "routers": {"lr_factor": 2, "weight_decay": 0.5}}
    optimizer = Optimizer(parts, training.Optimizer(name=name, momentum=0.9, groups=groups))
    controls = StepSettings(1, 0.5 if lr is None else 9, 0.5, float8=False, consensus=1)
    optimizer.update(controls, torch.tensor(1.0), lr)
    values = {(part.spec.kind, part.weight.unique().item()) for part in parts}
    assert values == {("matrices", 0.875), ("routers", 0.5), ("embedding", 0.75), ("norms", 1)}


def test_a_plugin_gets_each_groups_rate(tmp_path):
    changes = {"optimizer.name": "lion", "optimizer.groups.norms.lr_factor": 0, "train.steps": 2}
    with own_plugins():
        treadle.load_plugin(LION)
        treadle.train(tiny_recipe(tmp_path, changes), tmp_path / "run")
    weights = {k: v for k, v in tensors(tmp_path / "run").items() if "/weights/" in k}
    assert all(bool((values == 1).all()) == ("norm" in key) for key, values in weights.items())


def test_a_group_that_would_train_nothing_is_refused(tmp_path):
    treadle.train(tiny_recipe(tmp_path, {"train.steps": 1}), tmp_path / "base")
    lora = {"model.from": str(tmp_path / "base"), "lora.rank": 2}
    for kind, changes in (("head", {}), ("routers", {}), ("norms", lora), ("embedding", lora)):
        recipe = tiny_recipe(tmp_path, changes | {f"optimizer.groups.{kind}.lr_factor": 2})
        with pytest.raises(treadle.RecipeError, match=f"groups.{kind} has no effect"):
            preflight(recipe)
    with pytest.raises(treadle.RecipeError, match=r"groups\.embeddings: should be 'matrices', "):
        tiny_recipe(tmp_path, {"optimizer.groups.embeddings.lr_factor": 2})


def test_a_run_does_not_go_on_with_other_groups(tmp_path):
    changes = {"optimizer.weight_decay": 0, "optimizer.groups.norms.weight_decay": 1}
    recipe = tiny_recipe(tmp_path, changes)
    treadle.train(recipe, tmp_path / "run", stop_at=4)
    for change in ("optimizer.groups.norms.lr_factor=2", "optimizer.weight_decay_until=0.1"):
        with pytest.raises(treadle.InputError, match=change.partition("=")[0]):
            treadle.train(recipe.with_overrides([change]), tmp_path / "run")
