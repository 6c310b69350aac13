"""DiLoCo, and gossip's local steps and smaller messages, against plain loops of their equations."""

import math

import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector

import treadle
from support.reference import Reference
from support.runs import assert_identical, metrics, tensors
from support.tiny import tiny_recipe
from treadle.run_folder import RunFolder

WORKERS, STEPS = 3, 9
SMALL = {"train.batch_size": 2 * WORKERS, "train.steps": STEPS}
SMALL["optimizer.eps"] = 1e-6  # Adam magnifies rounding in gradients as small as its eps.


def as_received(tensor, bits, density):
    if tensor.dim() == 1:
        return tensor.clone()
    received = np.zeros(tensor.shape)
    for row, target in zip(tensor.double().numpy(), received, strict=True):
        places = np.argsort(-abs(row))[: math.ceil(density * len(row))]
        values = row[places]
        if bits < 32 and values.any():
            levels = np.linspace(-1, 1, 2**bits) * abs(values).max()
            nearest = levels[abs(values[:, None] - levels).argmin(axis=1)]
            values = nearest * (nearest @ values) / (nearest @ nearest)
        target[places] = values
    return torch.from_numpy(received).float()


class Plain:
    """A model and optimizers for each worker."""

    def __init__(self, recipe):
        self.reference = reference = Reference(recipe)
        self.models = [reference.model() for _ in range(WORKERS)]
        self.weights = [{n: p.data for n, p in m.named_parameters()} for m in self.models]
        self.optimizers, self.losses = [], []
        for model in self.models:
            named, is_muon = model.named_parameters(), recipe.optimizer.name == "muon"
            matrices = {p for name, p in named if is_muon and name.endswith("_proj.weight")}
            self.optimizers.append(reference.adamw(set(model.parameters()) - matrices))
            if matrices:
                rule = {"momentum": 0.9, "weight_decay": 0.1, "adjust_lr_fn": "match_rms_adamw"}
                self.optimizers.append(torch.optim.Muon(list(matrices), **rule))

    def flat(self):
        return torch.stack([parameters_to_vector(m.parameters()) for m in self.models]).detach()

    def backward(self, step):
        rows, backward = self.reference.rows(step), self.reference.backward
        self.losses.append(
            np.mean([backward(m, rows[i::WORKERS]) for i, m in enumerate(self.models)])
        )

    def update(self, step):
        for optimizer in self.optimizers:
            self.reference.update(optimizer, step)

    def assert_matches(self, run, is_exact):
        """Where messages are rounded, a value at the edge between two levels may go either way."""
        assert metrics(run, "loss") == pytest.approx(self.losses, abs=1e-5 if is_exact else 1e-4)
        stored, expected = tensors(run), self.flat()
        found = [stored[f"{i}/weights/{n}"] for i in range(WORKERS) for n in self.weights[i]]
        errors = (parameters_to_vector(found) - expected.flatten()).abs()
        assert errors.quantile(1.0 if is_exact else 0.99) < 2e-5
        distance = (expected - expected.mean(0)).square().sum(1).mean().sqrt().item()
        assert metrics(run, "worker_distance")[-1] == pytest.approx(distance, abs=1e-3)


DENSE = {"every": 4, "outer_lr": 0.7, "outer_momentum": 0.9, "fragments": 1, "overlap": 0}
DENSE |= {"keep_local": 0, "bits": 32, "density": 1}
STREAMING = {"fragments": 2, "overlap": 1, "keep_local": 0.25}
SPARSE = {"density": 0.25, "error_decay": 0.9, "outer_momentum": 0, "every": 3}
VARIANTS = {
    "DiLoCo": ("adamw", {}),
    "MuLoCo": ("muon", {"every": 3}),
    "streaming": ("adamw", STREAMING),
    "four bits, streaming": ("adamw", STREAMING | {"bits": 4, "error_decay": 1}),
    "sparse": ("muon", SPARSE),
    "sparse in two bits": ("adamw", SPARSE | {"bits": 2}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_diloco_matches_its_equations(tmp_path, monkeypatch, variant):
    optimizer, changes = VARIANTS[variant]
    asked = DENSE | changes
    inner = {"optimizer.name": optimizer}
    if optimizer == "muon":
        inner["optimizer.momentum"] = 0.9  # Constant, as in PyTorch's Muon.
    recipe = tiny_recipe(tmp_path, SMALL | inner | {"diloco": asked | {"workers": WORKERS}})
    treadle.train(recipe, tmp_path / "run")

    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)  # For PyTorch's Muon.
    plain, momentum = Plain(recipe), asked["outer_momentum"]
    outer = {name: values.clone() for name, values in plain.weights[0].items()}
    sgd = torch.optim.SGD(outer.values(), asked["outer_lr"], momentum, nesterov=momentum > 0)
    errors, arrivals = [dict.fromkeys(outer, 0) for _ in range(WORKERS)], {}
    for step in range(1, STEPS + 1):
        plain.backward(step)
        plain.update(step)
        for name in outer:
            layer = int(name.split(".")[2]) if "layers" in name else 2
            first = (layer % asked["fragments"] + 1) * asked["every"] // asked["fragments"]
            if step >= first and (step - first) % asked["every"] == 0:
                messages = []
                for weights, error in zip(plain.weights, errors, strict=True):
                    owed = asked.get("error_decay", 0) * error[name] + outer[name] - weights[name]
                    messages.append(as_received(owed, asked["bits"], asked["density"]))
                    error[name] = owed - messages[-1]
                arrivals.setdefault(step + asked["overlap"], {})[name] = sum(messages) / WORKERS
        arrived = arrivals.pop(step, {})
        for name, values in outer.items():
            values.grad = arrived.get(name)
        sgd.step()
        for weights in plain.weights:
            for name in arrived:
                kept = asked["keep_local"]
                weights[name].copy_(kept * weights[name] + (1 - kept) * outer[name])
    plain.assert_matches(tmp_path / "run", is_exact=asked["bits"] == 32 and asked["density"] == 1)


@pytest.mark.parametrize(
    ("scheme", "topology", "bits", "density"),
    [
        ("awc", "one_peer_ring", 32, 1),
        ("atc", "one_peer_exponential", 4, 1),
        ("awc", "complete", 8, 0.25),
    ],
)
def test_gossip_with_local_steps_matches_its_equations(tmp_path, scheme, topology, bits, density):
    asked = {"scheme": scheme, "topology": topology, "bits": bits, "density": density}
    recipe = tiny_recipe(tmp_path, SMALL | {"gossip": asked | {"workers": WORKERS, "every": 2}})
    treadle.train(recipe, tmp_path / "run")

    plain = Plain(recipe)
    offsets = {"complete": [0], "one_peer_ring": [1, -1], "one_peer_exponential": [1, 2]}[topology]
    known = {offset: Plain(recipe).weights for offset in offsets}

    def mix(number):
        offset = offsets[number % len(offsets)]
        for name in plain.weights[0]:
            copies = [own[name] for own in known[offset]]
            for weights, copy in zip(plain.weights, copies, strict=True):
                copy += as_received(weights[name] - copy, bits, density)
            for i, weights in enumerate(plain.weights):
                heard = (copies[i] + copies[i - offset - WORKERS * (offset < 0)]) / 2
                target = heard if offset else sum(copies) / WORKERS
                weights[name] += min(1, 2 * density) * (target - copies[i])

    for step in range(1, STEPS + 1):
        plain.backward(step)
        if scheme == "awc" and step % 2 == 0:
            mix(step // 2 - 1)
        plain.update(step)
        if scheme == "atc" and step % 2 == 0:
            mix(step // 2 - 1)
    plain.assert_matches(tmp_path / "run", is_exact=bits == 32)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_one_worker_with_a_plain_outer_step_is_ordinary_training(tmp_path, optimizer):
    recipe = tiny_recipe(tmp_path, {"optimizer.name": optimizer})
    lone = {"diloco": {"workers": 1, "every": 1, "outer_lr": 1, "outer_momentum": 0}}
    treadle.train(recipe, tmp_path / "plain")
    treadle.train(recipe.with_overrides(lone), tmp_path / "lone")
    for key in ("loss", "val_loss", "grad_norm"):
        expected = metrics(tmp_path / "plain", key)
        assert metrics(tmp_path / "lone", key) == pytest.approx(expected, abs=1e-5)


def test_periodic_work_waits_for_an_exchange_and_changes_nothing(tmp_path):
    class Stop(treadle.Hook):
        def on_step(self, report):
            report.stop_reason = "enough" if report.step == 10 else None

    diloco = {"workers": 2, "every": 8, "fragments": 2, "overlap": 1}
    recipe = tiny_recipe(tmp_path, {"diloco": diloco, "train.steps": 20, "checkpoint.keep": 9})
    often = recipe.with_overrides(["eval.every=6", "checkpoint.every=2", "logging.every=3"])
    treadle.train(recipe, tmp_path / "rarely", hooks=[Stop()])
    assert treadle.train(often, tmp_path / "often", hooks=[Stop()], stop_at=8).status == "stopped"
    assert treadle.train(often, tmp_path / "often", hooks=[Stop()]).steps == 13
    assert_identical(tmp_path / "often", tmp_path / "rarely")
    folder = RunFolder(tmp_path / "often")
    assert folder.checkpoint_steps() == [5, 8, 9, 13]
    assert [line["step"] for line in folder.read_metrics() if "val_loss" in line] == [9, 13]
    assert metrics(tmp_path / "often", "step") == [3, 6, 8, 9, 12, 13]


def test_a_new_run_carries_the_outer_state_on_or_refuses(tmp_path):
    changes = {"diloco": {"workers": 2, "every": 2}, "schedule.name": "constant", "train.steps": 6}
    recipe = tiny_recipe(tmp_path, changes)
    treadle.train(recipe, tmp_path / "whole")
    treadle.train(recipe.with_overrides(["train.steps=3"]), tmp_path / "first")
    carry = dict.fromkeys(("optimizer", "data", "step"), True)
    later = recipe.with_overrides({"model.from": str(tmp_path / "first"), "model.carry": carry})
    treadle.train(later, tmp_path / "later")
    assert metrics(tmp_path / "later", "loss") == metrics(tmp_path / "whole", "loss")[3:]
    with pytest.raises(treadle.RecipeError, match=r"needs the same diloco\.bits"):
        treadle.train(later.with_overrides(["diloco.bits=8"]), tmp_path / "other")


def test_workers_that_diverge_keep_their_lines(tmp_path):
    class Spoil(treadle.Hook):
        def on_start(self, run):
            self.weights = next(run.model.parameters()).data

        def on_step(self, report):
            if report.step == 2:
                self.weights[1] = torch.nan

    changes = {"diloco": {"workers": 2, "every": 6}, "train.max_bad_steps": 3}
    result = treadle.train(tiny_recipe(tmp_path, changes), tmp_path / "run", hooks=[Spoil()])
    assert (result.status, result.steps) == ("diverged", 6)
    assert metrics(tmp_path / "run", "step") == [1, 2, 3, 4, 5]
    assert metrics(tmp_path / "run", "skipped_steps") == [1, 2, 3]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"diloco": {"every": 10, "fragments": 3}}, "must divide every"),
        ({"diloco": {"every": 10, "fragments": 2, "overlap": 5}}, "must be below"),
        ({"diloco": {"every": 8, "fragments": 4}}, "at most 3"),
        ({"diloco": {"bits": 32, "error_decay": 0.9}}, "error_decay has no effect"),
        ({"diloco.workers": 3}, r"diloco.workers \(3\) must divide train.batch_size"),
        ({"diloco.workers": 4, "stages": [{"from": 0.5, "batch_size": 6}]}, "stages.0.batch_size"),
        ({"diloco.every": 2, "parallel.shard": 2}, "needs 8 processes, not 1"),
        ({"diloco": {"every": 10, "overlap": 3}}, "ends at step 12, before the workers' first"),
        ({"gossip": {"workers": 2, "every": 13}}, "gossip.every is 13, and training ends"),
        ({"gossip": {"workers": 1, "bits": 4}}, "a lone worker sends nothing"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, changes, message):
    with pytest.raises(treadle.RecipeError, match=message):
        treadle.train(tiny_recipe(tmp_path, changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()
