"""`micro_batch_size: auto` where memory runs out. An objective stands in for a small device."""

import pytest
import torch

import treadle
from support.runs import assert_identical, metrics
from support.tiny import tiny_recipe
from treadle.optim.optimizer import Optimizer
from treadle.plugins.registry import own_plugins
from treadle.run_folder import RunFolder

CRAMPED = '''
import torch
import treadle

@treadle.offer("cramped")
class Cramped(treadle.Objective):
    """From step 4 on, the last rank fails in the backward pass, with some gradients made."""

    class Options(treadle.Options):
        most: int = 2

    def before_forward(self, controls):
        self.step = controls.step

    def loss(self, output):
        world, block = self.context.world, output.model.blocks[0]
        held = len(output.batch.tokens) - hasattr(block.forward, "func")  # Recomputed.
        if world.rank == world.size - 1 and self.step >= 4 and held > self.options.most:
            output.states.register_hook(self.fail)
        return super().loss(output)

    def fail(self, _):
        raise torch.OutOfMemoryError
'''


@pytest.fixture
def train(tmp_path, cli):
    (tmp_path / "cramped.py").write_text(CRAMPED)
    changes = {"objective.name": "cramped", "train.batch_size": 8, "train.steps": 8}
    changes |= {"checkpoint.every": 2, "eval.every": 4, "train.kernels": "plain"}
    with own_plugins():
        treadle.load_plugin(tmp_path / "cramped.py")
        (tmp_path / "recipe.yaml").write_text(tiny_recipe(tmp_path, changes).to_yaml())
        plugin = ("--plugin", tmp_path / "cramped.py")
        yield lambda name, *arguments: cli(
            "train", tmp_path / "recipe.yaml", *arguments, *plugin, "--out", tmp_path / name
        )


def hardware(run):
    return RunFolder(run).read_result().hardware


def test_the_step_is_taken_again_as_if_the_smaller_size_had_been_stated(tmp_path, train):
    outcome = train("auto")
    assert outcome.code == 0, outcome.err
    assert outcome.err.count("memory ran out in step 4") == 2
    assert hardware(tmp_path / "auto")["micro_batch_size"] == 2
    assert train("stated", "--stop-at", 3).code == 75
    assert train("stated", "train.micro_batch_size=2").code == 0
    assert_identical(tmp_path / "auto", tmp_path / "stated")
    for key in ("loss", "tokens", "val_loss"):
        assert metrics(tmp_path / "auto", key) == metrics(tmp_path / "stated", key)

    assert train("resumed", "--stop-at", 5).code == 75
    assert "ran out" not in train("resumed").err
    assert_identical(tmp_path / "resumed", tmp_path / "auto")


@pytest.mark.parametrize(
    ("settings", "launch", "size"),
    [([], ["--nproc", 2], 2), (["gossip.workers=2", "objective.most=4"], [], 4)],
)
def test_ranks_and_packed_workers_go_on_from_the_checkpoint(
    tmp_path, train, settings, launch, size
):
    outcome = train("auto", *settings, *launch)
    assert outcome.code == 0, outcome.err
    assert f"goes on with micro-batch {size}" in outcome.err
    assert hardware(tmp_path / "auto")["micro_batch_size"] == size
    assert train("stated", *settings, f"train.micro_batch_size={size}").code == 0
    expected = metrics(tmp_path / "stated", "loss")
    assert metrics(tmp_path / "auto", "loss") == pytest.approx(expected, abs=1e-5)


def test_where_one_sequence_is_too_much_blocks_are_recomputed(tmp_path, train):
    outcome = train("auto", "objective.most=0", "train.batch_size=1")
    assert outcome.code == 0, outcome.err
    assert hardware(tmp_path / "auto")["recompute"]
    assert metrics(tmp_path / "auto", "step") == list(range(1, 9))


@pytest.mark.parametrize("setting", ["train.micro_batch_size=4", "objective.most=-1"])
def test_a_stated_size_stands_and_the_attempts_come_to_an_end(train, setting):
    outcome = train("run", setting)
    assert (outcome.code, "The device ran out of memory" in outcome.err) == (1, True), outcome.err


def test_a_half_made_update_is_not_made_again(tmp_path, monkeypatch):
    updates = []

    def update(*_):
        updates.append(None)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Optimizer, "update", update)
    with pytest.raises(treadle.TreadleError, match="The device ran out of memory"):
        treadle.train(tiny_recipe(tmp_path), tmp_path / "run")
    assert len(updates) == 1
