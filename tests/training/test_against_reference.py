"""Whole runs against plain PyTorch loops around the Llama of `transformers`."""

import math

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

import treadle
from support.reference import Reference
from support.runs import metrics, tensors
from support.tiny import tiny_recipe


def assert_same_weights(run, model, worker=0, role="weights", tolerance=2e-5):
    stored = tensors(run)
    for name, parameter in model.named_parameters():
        values = stored.get(f"{worker}/{role}/{name}", stored[f"{worker}/weights/{name}"])
        torch.testing.assert_close({name: values}, {name: parameter.data}, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"model.tie_embeddings": False, "train.micro_batch_size": 3, "optimizer.clip": 0.3},
        {"train.z_loss": 0.01, "train.recompute_every": 1},
    ],
)
def test_adamw_runs_match(tmp_path, changes):
    recipe = tiny_recipe(tmp_path, changes)
    result = treadle.train(recipe, tmp_path / "run")
    reference = Reference(recipe)
    model, losses = reference.model(), []
    optimizer = reference.adamw(model.parameters())
    for step in range(1, 13):
        losses.append(reference.backward(model, reference.rows(step)))
        reference.update(optimizer, step)
    assert metrics(tmp_path / "run", "loss") == pytest.approx(losses, abs=1e-5)
    assert_same_weights(tmp_path / "run", model)

    final = AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")
    source, nats, targets = reference.prepared.corpus.validation["text"], 0, []
    for row in map(source.row, range(len(source))):
        logits = final(torch.from_numpy(row.tokens)[None]).logits[0]
        nats += F.cross_entropy(logits, torch.from_numpy(row.targets), reduction="sum").item()
        targets += row.targets[row.targets >= 0].tolist()
    assert result.val_loss == pytest.approx(nats / len(targets), abs=1e-5)
    size = sum(target < 256 for target in targets)
    assert result.val_bits_per_byte == pytest.approx(nats / math.log(2) / size, abs=1e-5)


@pytest.mark.parametrize(
    ("changes", "momentum_at"),
    [
        ({}, lambda step: 0.8 + step / 10_000),
        ({"optimizer.momentum_warmup_steps": 8}, lambda step: min(0.8 + step / 80, 0.9)),
        ({"defaults": 2}, lambda step: 0.9),
    ],
)
def test_muon_matches_torchs(tmp_path, monkeypatch, changes, momentum_at):
    monkeypatch.setattr(
        torch.Tensor, "bfloat16", torch.Tensor.clone
    )  # Or PyTorch's would leave fp32.
    recipe = tiny_recipe(tmp_path, {"optimizer.name": "muon"} | changes)
    treadle.train(recipe, tmp_path / "run", stop_at=5)
    treadle.train(recipe, tmp_path / "run")
    reference = Reference(recipe)
    model, losses = reference.model(), []
    matrices = {p for name, p in model.named_parameters() if name.endswith("_proj.weight")}
    muon = torch.optim.Muon(
        list(matrices), momentum=0.9, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"
    )
    adamw = reference.adamw(p for p in model.parameters() if p not in matrices)
    for step in range(1, 13):
        losses.append(reference.backward(model, reference.rows(step)))
        muon.param_groups[0]["momentum"] = momentum_at(step)
        reference.update(muon, step)
        reference.update(adamw, step)
    assert metrics(tmp_path / "run", "loss") == pytest.approx(losses, abs=1e-5)
    assert_same_weights(tmp_path / "run", model)


@pytest.mark.parametrize(("levels", "factor"), [(3, 1.0), (17, 0.4)])
def test_few_levels_match_a_straight_through_estimator(tmp_path, levels, factor):
    recipe = tiny_recipe(tmp_path, {"quantize.levels": levels, "train.steps": 6})
    treadle.train(recipe, tmp_path / "run")
    reference = Reference(recipe)
    model, losses = reference.model(), []
    optimizer = reference.adamw(model.parameters())

    def straight_through(weight):
        step = (factor * weight.abs().mean()).half().float()
        quantized = step * (weight / step).round().clamp(-(levels // 2), levels // 2)
        return quantized.detach() + (weight - weight.detach())

    def forward(tokens):
        swapped = {n: straight_through(p) for n, p in model.named_parameters() if "_proj" in n}
        return torch.func.functional_call(model, swapped, tokens)

    for step in range(1, 7):
        losses.append(reference.backward(model, reference.rows(step), forward))
        reference.update(optimizer, step)
    assert metrics(tmp_path / "run", "loss") == pytest.approx(losses, abs=1e-4)
    assert_same_weights(tmp_path / "run", model, role="latent", tolerance=1e-4)


def mixing_matrix(topology, count, zero_based_step):
    if topology == "complete":
        return torch.full((count, count), 1 / count)
    if topology == "one_peer_ring":
        offset = 1 if zero_based_step % 2 == 0 else -1
    else:
        offset = 2 ** (zero_based_step % math.ceil(math.log2(count)))
    matrix = torch.eye(count) / 2
    for worker in range(count):
        matrix[worker, (worker - offset) % count] += 0.5
    return matrix


@pytest.mark.parametrize("adaptive", [None, {"start_fraction": 0.4, "power": 2}])
@pytest.mark.parametrize("topology", ["complete", "one_peer_ring", "one_peer_exponential"])
@pytest.mark.parametrize("scheme", ["awc", "atc"])
def test_gossip_matches_its_equations(tmp_path, scheme, topology, adaptive):
    count, steps = 5, 6
    gossip = {
        "workers": count,
        "scheme": scheme,
        "topology": topology,
        "adaptive_consensus": adaptive,
    }
    changes = {"gossip": gossip, "train.batch_size": 10, "train.steps": steps, "model.layers": 1}
    changes |= {"schedule.name": "cosine", "schedule.min_ratio": 0.3, "train.micro_batch_size": 5}
    changes["optimizer.eps"] = 1e-6  # Adam magnifies rounding in gradients as small as its eps.
    recipe = tiny_recipe(tmp_path, changes)
    treadle.train(recipe, tmp_path / "run")

    reference = Reference(recipe)
    models = [reference.model() for _ in range(count)]
    optimizers = [reference.adamw(model.parameters()) for model in models]
    rates = [reference.prepared.timeline.at(step + 1).lr for step in range(steps)]

    def mix(r):
        start = math.ceil(0.4 * steps)
        strength = (rates[r] / max(rates[start:])) ** 2 if adaptive and r >= start else 1
        matrix = strength * mixing_matrix(topology, count, r) + (1 - strength) * torch.eye(count)
        for copies in zip(*(model.parameters() for model in models), strict=True):
            mixed = torch.tensordot(matrix, torch.stack(copies).detach(), dims=1)
            for parameter, values in zip(copies, mixed, strict=True):
                parameter.data.copy_(values)

    losses = []
    for r in range(steps):
        rows = reference.rows(r + 1)
        losses.append(
            sum(reference.backward(m, rows[i::count]) for i, m in enumerate(models)) / count
        )
        if scheme == "awc":
            mix(r)
        for optimizer in optimizers:
            reference.update(optimizer, r + 1)
        if scheme == "atc":
            mix(r)

    assert metrics(tmp_path / "run", "loss") == pytest.approx(losses, abs=1e-5)
    for worker, model in enumerate(models):
        assert_same_weights(tmp_path / "run", model, worker, tolerance=5e-6)
    flat = torch.stack(
        [torch.nn.utils.parameters_to_vector(m.parameters()) for m in models]
    ).detach()
    final = AutoModelForCausalLM.from_pretrained(tmp_path / "run/model").parameters()
    torch.testing.assert_close(
        torch.nn.utils.parameters_to_vector(final), flat.mean(0), rtol=0, atol=2e-5
    )
    distance = (flat - flat.mean(0)).square().sum(1).mean().sqrt().item()
    assert metrics(tmp_path / "run", "worker_distance")[-1] == pytest.approx(distance, abs=1e-4)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_one_worker_is_ordinary_training(tmp_path, optimizer):
    recipe = tiny_recipe(
        tmp_path, {"optimizer.name": optimizer, "model.qkv_bias": True, "model.qk_norm": True}
    )
    plain = treadle.train(recipe, tmp_path / "plain")
    lone = treadle.train(recipe.with_overrides(["gossip.workers=1"]), tmp_path / "lone")
    assert lone.val_loss == pytest.approx(plain.val_loss, abs=1e-5)
    assert metrics(tmp_path / "lone", "loss") == pytest.approx(
        metrics(tmp_path / "plain", "loss"), abs=1e-5
    )


def test_validation_leaves_the_workers_untouched(tmp_path):
    recipe = tiny_recipe(tmp_path, {"gossip": {"workers": 4, "scheme": "atc"}})
    treadle.train(recipe, tmp_path / "rarely")
    treadle.train(recipe.with_overrides(["eval.every=1"]), tmp_path / "often")
    assert metrics(tmp_path / "often", "loss") == metrics(tmp_path / "rarely", "loss")
    assert (
        metrics(tmp_path / "often", "bytes_sent")[-1] == 12 * 4 * recipe.model.shape(320).parameters
    )


def test_lora_trains_only_its_factors_and_is_merged(tmp_path):
    treadle.train(tiny_recipe(tmp_path), tmp_path / "base")
    lora = {
        "model.from": str(tmp_path / "base"),
        "lora": {"rank": 2, "alpha": 6, "filter": "[qv]_proj"},
    }
    result = treadle.train(tiny_recipe(tmp_path, lora | {"optimizer.lr": 0.03}), tmp_path / "run")
    assert result.val_loss < result.initial_val_loss
    base, tuned = tensors(tmp_path / "base"), tensors(tmp_path / "run")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")
    for name, parameter in merged.named_parameters():
        key = f"0/weights/{name}"
        assert key not in tuned
        added = 0
        if "q_proj" in name or "v_proj" in name:
            layer = key.removesuffix("weight")
            added = 3 * tuned[f"{layer}lora_b"] @ tuned[f"{layer}lora_a"]
            assert added.norm() > 0
        torch.testing.assert_close(parameter.data, base[key] + added)
    again = tiny_recipe(tmp_path, {"model.from": str(tmp_path / "run"), "train.steps": 1})
    assert treadle.train(again, tmp_path / "again").initial_val_loss == pytest.approx(
        result.val_loss, abs=1e-5
    )
