"""Whole runs on fused blocks, and on the arena's memory."""

import json
import platform
import random
import shutil

import pytest
import torch

import treadle
from support.runs import assert_identical, metrics
from support.tiny import tiny_recipe
from treadle.kernels.cpu.heap import keep_freed_memory, return_freed_memory
from treadle.kernels.selection import Kernels

pytestmark = pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or not shutil.which("g++"), reason="needs GCC and glibc"
)
ON_CPU = {"train.device": "cpu"}
FEATURES = {
    "masks": {"data.document_masking": True, "train.micro_batch_size": 3, "train.z_loss": 1e-3},
    "sharding": {"parallel.cpu_offload": True, "train.micro_batch_size": 3},
    "recomputation": {"train.recompute_every": 1},
    "gossip": {"gossip.workers": 2, "gossip.scheme": "atc"},
    "stages": {"stages": [{"from_step": 3, "seq_len": 13}, {"from": 0.7, "seq_len": 200}]},
}


@pytest.fixture
def kernels_win(monkeypatch):
    winners = Kernels(blocked_attention=True)
    monkeypatch.setattr("treadle.training.choices.fastest_kernels", lambda *_: winners)


@pytest.mark.parametrize("feature", FEATURES)
def test_a_fused_run_matches_the_plain_one_and_resumes_exactly(tmp_path, kernels_win, feature):
    changes = ON_CPU | FEATURES[feature]
    treadle.train(tiny_recipe(tmp_path, changes | {"train.kernels": "plain"}), tmp_path / "plain")
    recipe = tiny_recipe(tmp_path, changes)
    assert treadle.train(recipe, tmp_path / "fused").hardware["kernels"]["fused"]
    expected = metrics(tmp_path / "plain", "loss")
    assert metrics(tmp_path / "fused", "loss") == pytest.approx(expected, abs=1e-5)
    for stop_at in (5, None):
        treadle.train(recipe, tmp_path / "resumed", stop_at=stop_at)
    assert_identical(tmp_path / "resumed", tmp_path / "fused")


@pytest.mark.parametrize("changes", [{"model.qk_norm": True}, {"float8.recipe": "rowwise"}])
def test_blocks_with_other_layers_are_not_fused(tmp_path, kernels_win, changes):
    recipe = tiny_recipe(tmp_path, ON_CPU | changes | {"train.steps": 1})
    assert not treadle.train(recipe, tmp_path / "run").hardware["kernels"]["fused"]


def test_the_probe_still_sees_every_layer(tmp_path, kernels_win):
    recipe = tiny_recipe(tmp_path, ON_CPU | {"train.steps": 2, "logging.probe_every": 2})
    assert treadle.train(recipe, tmp_path / "run").hardware["kernels"]["fused"]
    layers = json.loads((tmp_path / "run/probe/step-2.json").read_text())["modules"]
    assert all({"output", "gradient"} <= found.keys() for found in layers.values())


def test_a_run_that_began_unfused_goes_on_unfused(tmp_path, kernels_win, monkeypatch):
    recipe = tiny_recipe(tmp_path, ON_CPU)
    with monkeypatch.context() as earlier:
        earlier.setattr("treadle.training.choices._can_fuse", lambda *_: False)
        treadle.train(recipe, tmp_path / "whole")
        treadle.train(recipe, tmp_path / "resumed", stop_at=5)
    treadle.train(recipe, tmp_path / "resumed")
    assert_identical(tmp_path / "resumed", tmp_path / "whole")


def test_the_arena_keeps_tensors_apart_and_joins_its_gaps():
    keep_freed_memory()
    chance, held = random.Random(0), {}
    for number in range(2000):
        held[number] = torch.full((chance.randrange(1, 100_000),), number, dtype=torch.int32)
        if len(held) > 40:
            oldest = chance.choice(list(held))
            assert held.pop(oldest).eq(oldest).all()
        if number % 100 == 0:
            return_freed_memory()
    assert all(tensor.data_ptr() % 64 == 0 and tensor.eq(n).all() for n, tensor in held.items())
    size = 1 << 30  # Larger than any gap that earlier tests can have left between tensors.
    halves = [torch.empty(size, dtype=torch.uint8) for _ in range(2)]
    start = halves[0].data_ptr()
    del halves
    assert torch.empty(2 * size, dtype=torch.uint8).data_ptr() == start
