from dataclasses import asdict

import pytest
import torch

import treadle
from support.runs import assert_identical, metrics, train_on_ranks
from support.tiny import tiny_recipe
from treadle.kernels.selection import Kernels
from treadle.parallel.watchdog import compiling_as_busy
from treadle.parallel.world import World

MASKED = {"data.document_masking": True, "train.micro_batch_size": 3, "train.z_loss": 1e-3}


@pytest.mark.external
def test_the_tuned_path_matches_the_plain_one_and_resumes_exactly(tmp_path, monkeypatch):
    plain = tiny_recipe(tmp_path, MASKED | {"train.kernels": "plain"})
    treadle.train(plain, tmp_path / "plain")
    monkeypatch.setattr("treadle.training.choices.fastest_kernels", lambda *_: Kernels(True, True))
    tuned = tiny_recipe(tmp_path, MASKED | {"train.compile": True, "train.recompute_every": 1})
    result = treadle.train(tuned, tmp_path / "tuned")
    assert result.hardware["compile"]
    assert result.hardware["kernels"] == asdict(Kernels(True, True))
    expected = metrics(tmp_path / "plain", "loss")
    assert metrics(tmp_path / "tuned", "loss") == pytest.approx(expected, abs=1e-5)
    for stop_at in (5, None):
        treadle.train(tuned, tmp_path / "resumed", stop_at=stop_at)
    assert_identical(tmp_path / "resumed", tmp_path / "tuned")


@pytest.mark.acceptance
def test_compiling_combines_with_sharding_tensor_parallelism_and_float8(tmp_path):
    jobs = {
        "shards": ({"float8.until": 0.5}, {"parallel.shard": 2}, 0.02),
        "tensor": ({}, {"parallel.tensor": 2, "train.activation_memory_budget": 0.5}, 1e-4),
    }
    compiled = [
        (tiny_recipe(tmp_path, job | layout | {"train.compile": True}), tmp_path / name, None)
        for name, (job, layout, _) in jobs.items()
    ]
    train_on_ranks(2, compiled)
    for name, (job, _, tolerance) in jobs.items():
        treadle.train(tiny_recipe(tmp_path, job), tmp_path / f"{name} alone")
        expected = metrics(tmp_path / f"{name} alone", "loss")
        assert metrics(tmp_path / name, "loss") == pytest.approx(expected, abs=tolerance)


@pytest.mark.acceptance
def test_one_graph_serves_experts_whatever_their_loads(tmp_path):
    experts = {"model.experts": {"count": 6, "active": 2}, "model.mlp_bias": True}
    treadle.train(tiny_recipe(tmp_path, experts), tmp_path / "eager")
    counters = torch._dynamo.utils.counters
    counters.clear()
    compiled = experts | {"train.compile": True, "train.recompute_every": 1}
    treadle.train(tiny_recipe(tmp_path, compiled), tmp_path / "compiled")
    assert not counters["graph_break"]
    assert counters["stats"]["unique_graphs"] <= 3  # The block, and the loss's two passes.
    expected = metrics(tmp_path / "eager", "loss")
    assert metrics(tmp_path / "compiled", "loss") == pytest.approx(expected, abs=1e-4)


def test_compiling_is_not_taken_for_a_hang():
    world, while_compiling = World(torch.device("cpu")), []

    def compiler(graph, _):
        while_compiling.append(world.was_busy(within_seconds=0))
        return graph

    with compiling_as_busy(world):
        assert not world.was_busy(within_seconds=3600)
        torch.compile(lambda x: x + 1, backend=compiler)(torch.ones(1))
    assert while_compiling == [True]
    assert not world.was_busy(within_seconds=0)
    assert world.was_busy(within_seconds=3600)


def test_without_a_compiler_the_run_is_eager_and_says_so(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    recipe = tiny_recipe(tmp_path, {"train.compile": True, "train.device": "cpu"})
    assert not treadle.train(recipe, tmp_path / "run").hardware["compile"]
    assert "no compiler" in capsys.readouterr().err


def test_kernels_are_measured_once_and_then_remembered(tmp_path, monkeypatch):
    changes = {"model.width": 128, "data.seq_len": 128, "train.steps": 1, "train.device": "cpu"}
    recipe = tiny_recipe(tmp_path, changes | {"data.cache_dir": str(tmp_path / "cache")})
    first = treadle.train(recipe, tmp_path / "first")
    monkeypatch.setattr("treadle.kernels.trials._seconds", lambda *_: pytest.fail("timed again"))
    assert treadle.train(recipe, tmp_path / "second").hardware == first.hardware


@pytest.mark.parametrize(
    ("asked", "winner", "chosen"), [("auto", 0, "bf16"), ("auto", 1, "fp32"), ("bf16", 1, "bf16")]
)
def test_auto_precision_takes_the_faster_type(tmp_path, monkeypatch, asked, winner, chosen):
    monkeypatch.setattr("treadle.devices.choice._has_bf16", lambda _: True)
    monkeypatch.setattr(
        "treadle.kernels.trials._winner", lambda first, others, *_: [first, *others][winner]
    )
    changes = {"model.width": 128, "train.steps": 1, "train.device": "cpu"}
    changes |= {"train.precision": asked, "train.kernels": "plain"}
    recipe = tiny_recipe(tmp_path, changes | {"data.cache_dir": str(tmp_path / "cache")})
    assert treadle.train(recipe, tmp_path / "run").hardware["precision"] == chosen
