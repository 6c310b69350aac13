"""Reading runs, and training them in several processes."""

import json
import os
import socket
import sys

import pytest
import torch

from support import forks
from treadle.checkpoint.reader import open_checkpoint
from treadle.run_folder import RunFolder

_RANK = """
import json, sys, treadle

for plugin in sys.argv[2:]:
    treadle.load_plugin(plugin)
for values, folder, *rest in json.loads(sys.argv[1]):
    options = dict(zip(("stop_at", "continue_from"), rest, strict=False))
    treadle.train(treadle.Recipe.from_dict(values), folder, **options)
"""


def metrics(run, key):
    return [line[key] for line in RunFolder(run).read_metrics() if key in line]


def tensors(run, step=None):
    """Everything in a checkpoint, by default the newest."""
    folder = RunFolder(run)
    checkpoint = open_checkpoint(folder.checkpoint(step or folder.checkpoint_steps()[-1]))
    return {key: checkpoint.read(key) for key in checkpoint.manifest.tensors}


def assert_identical(run, other):
    ours, theirs = tensors(run), tensors(other)
    assert ours.keys() == theirs.keys()
    assert [key for key in ours if not torch.equal(ours[key], theirs[key])] == []
    weights = "model/model.safetensors"
    assert (run / weights).read_bytes() == (other / weights).read_bytes()


def assert_same_training(run, other):
    """Up to rounding. The optimizers' first moments are running means of the gradients."""
    assert metrics(run, "tokens") == metrics(other, "tokens")
    for key in ("loss", "val_loss", "grad_norm"):
        assert metrics(run, key), key
        assert metrics(run, key) == pytest.approx(metrics(other, key), abs=1e-4), key
    ours, theirs = tensors(run), tensors(other)
    assert ours.keys() == theirs.keys()
    for key in (key for key in ours if "/exp_avg/" in key or "/momentum/" in key):
        assert torch.dist(ours[key], theirs[key]) <= 1e-3 * theirs[key].norm(), key


def train_on_ranks(count, jobs, plugins=()):
    """Train (recipe, folder, stop_at[, continue_from]) in turn."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    listed = json.dumps([(recipe.to_dict(), *rest) for recipe, *rest in jobs], default=str)
    shared = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    ranks = [
        forks.popen(
            [sys.executable, "-P", "-c", _RANK, listed, *map(str, plugins)],
            server=n % 2,  # Ranks must agree though their sets come in other orders.
            env=os.environ
            | shared
            | {"RANK": str(n), "LOCAL_RANK": str(n), "OMP_NUM_THREADS": "1"},
        )
        for n in range(count)
    ]
    try:
        assert [rank.wait() for rank in ranks] == [0] * count
    finally:
        for rank in ranks:
            rank.kill()
