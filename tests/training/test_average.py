"""The average of the weights, against PyTorch's own and a plain mean."""

import pytest
import torch
from safetensors.torch import load_file
from torch.optim import swa_utils

import treadle
from support.runs import assert_identical, metrics, tensors, train_on_ranks
from support.tiny import tiny_recipe
from treadle.planning.plan import plan

STEPS = 12
KINDS = {"ema": {"decay": 0.8}, "mean": {"last": 3, "every": 2}}


def recipe_with(root, average, **changes):
    values = {
        "train.average": average,
        "schedule.name": "constant",
        "optimizer.lr": 0.01,
        "eval.every": 3,
        "data.validation_fraction": 0.02,
    }
    return tiny_recipe(root, values | changes)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("average")
    every_step = {"checkpoint.keep_every": 1}
    treadle.train(recipe_with(root, None, **every_step), root / "plain")
    for kind, average in KINDS.items():
        treadle.train(recipe_with(root, average), root / kind)
    return root


def weights_at(run, step):
    found = tensors(run, step).items()
    return {key.removeprefix("0/weights/"): t for key, t in found if "/weights/" in key}


def model_of(run):
    return load_file(run / "model/model.safetensors")


def test_the_moving_average_is_pytorchs_from_zero_with_its_bias_corrected(root):
    decay = KINDS["ema"]["decay"]
    expected = {name: torch.zeros_like(t) for name, t in weights_at(root / "plain", 1).items()}
    update = swa_utils.get_ema_multi_avg_fn(decay)
    for step in range(1, STEPS + 1):
        weights = weights_at(root / "plain", step)
        update(list(expected.values()), [weights[name] for name in expected], step)
    expected = {name: total / (1 - decay**STEPS) for name, total in expected.items()}
    torch.testing.assert_close(model_of(root / "ema"), expected, atol=1e-6, rtol=0)


def test_the_mean_is_that_of_the_last_checkpoints(root):
    last = [weights_at(root / "plain", step) for step in (8, 10, 12)]
    expected = {name: torch.stack([one[name] for one in last]).mean(0) for name in last[0]}
    torch.testing.assert_close(model_of(root / "mean"), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_training_is_untouched_and_the_average_is_what_is_validated(root, tmp_path, kind):
    run, plain = root / kind, root / "plain"
    assert metrics(run, "loss") == metrics(plain, "loss")
    assert metrics(run, "unaveraged_val_loss")[-1] == metrics(plain, "val_loss")[-1]
    result = treadle.train(recipe_with(root, KINDS[kind]), run)
    assert result.val_loss == metrics(run, "val_loss")[-1] != metrics(plain, "val_loss")[-1]
    for number, model in enumerate((run / "model", run / f"checkpoints/step-{STEPS}")):
        onward = recipe_with(root, None, **{"model": {"from": str(model)}, "train.steps": 1})
        loaded = treadle.train(onward, tmp_path / str(number)).initial_val_loss
        assert loaded == pytest.approx(result.val_loss, abs=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_that_is_extended_and_resumed_ends_the_same(root, tmp_path, kind):
    treadle.train(recipe_with(root, KINDS[kind], **{"train.steps": 9}), tmp_path)
    treadle.train(recipe_with(root, KINDS[kind]), tmp_path, stop_at=11)
    treadle.train(recipe_with(root, KINDS[kind]), tmp_path)
    assert_identical(tmp_path, root / kind)


def test_a_mean_can_be_asked_for_until_it_would_have_begun(root, tmp_path):
    for name, stop in (("early", 8), ("late", 9)):
        treadle.train(recipe_with(root, None), tmp_path / name, stop_at=stop)
    treadle.train(recipe_with(root, KINDS["mean"]), tmp_path / "early")
    assert_identical(tmp_path / "early", root / "mean")
    with pytest.raises(treadle.InputError, match="step 9 would have had share_of_average 0"):
        treadle.train(recipe_with(root, KINDS["mean"]), tmp_path / "late")


def test_a_run_that_carries_everything_carries_the_average(root, tmp_path):
    treadle.train(recipe_with(root, KINDS["ema"]), tmp_path / "first", stop_at=7)
    carry = {"optimizer": True, "data": True, "step": True}
    model = {"from": str(tmp_path / "first"), "carry": carry}
    treadle.train(recipe_with(root, KINDS["ema"], model=model), tmp_path / "second")
    assert_identical(tmp_path / "second", root / "ema")


def test_every_layout_has_the_same_average(root, tmp_path):
    layouts = {
        "shards": ("ema", {"parallel.shard": 2}),
        "tensor": ("mean", {"parallel.tensor": 2}),
        "offloaded": ("ema", {"parallel.replicate": 2, "parallel.cpu_offload": True}),
    }
    jobs = [
        (recipe_with(root, KINDS[kind], **keys), tmp_path / name, stop)
        for name, (kind, keys) in layouts.items()
        for stop in (9, None)
    ]
    train_on_ranks(2, jobs)
    for name, (kind, _) in layouts.items():
        spread, alone = tmp_path / name, root / kind
        torch.testing.assert_close(model_of(spread), model_of(alone), atol=2e-4, rtol=0)
        assert metrics(spread, "val_loss") == pytest.approx(metrics(alone, "val_loss"), abs=1e-5)


def test_gossip_averages_over_steps_and_workers(root, tmp_path):
    gossip = {"gossip": {"workers": 4, "scheme": "atc"}, "checkpoint.keep_every": 2}
    treadle.train(recipe_with(root, KINDS["mean"], **gossip), tmp_path)
    saved = [tensors(tmp_path, step) for step in (8, 10, 12)]
    for name, found in model_of(tmp_path).items():
        each = [one[f"{worker}/weights/{name}"] for one in saved for worker in range(4)]
        torch.testing.assert_close(found, torch.stack(each).mean(0), atol=1e-6, rtol=0)


def test_the_plan_counts_the_average(root):
    planned = plan(recipe_with(root, KINDS["ema"]))
    stored = sum(tensor.nbytes for tensor in tensors(root / "ema").values() if tensor.dim())
    assert planned.checkpoint_gib * 2**30 == stored
    more = planned.memory_per_device_gib - plan(recipe_with(root, None)).memory_per_device_gib
    assert more * 2**30 == pytest.approx(4 * planned.parameters)


@pytest.mark.parametrize(
    ("average", "others", "message"),
    [
        ({}, {}, "give decay or last"),
        ({"decay": 0.9, "last": 2}, {}, "give decay or last"),
        ({"decay": 0.9, "every": 2}, {}, "every goes with last"),
        ({"last": 4, "every": 4}, {}, "reach back beyond the start"),
        ({"last": 2}, {"quantize": {}}, "does not combine with quantize"),
        ({"last": 2}, {"lora": {}, "model.from": "/base"}, "does not combine with lora"),
    ],
)
def test_an_average_that_cannot_be_taken_is_refused(root, tmp_path, average, others, message):
    with pytest.raises(treadle.RecipeError, match=message):
        treadle.train(recipe_with(root, average, **others), tmp_path / "run")
    assert not (tmp_path / "run").exists()
