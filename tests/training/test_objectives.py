"""An objective of one's own, against plain autograd on whole logits."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import treadle
from support.runs import metrics
from support.tiny import tiny_recipe
from treadle.data.batches import lay_out
from treadle.data.rows import IGNORED, Row
from treadle.kernels.selection import Kernels
from treadle.model.decoder import Decoder
from treadle.parallel.world import World
from treadle.training.feed import DataParallelRanks, Packing, StepRows
from treadle.training.objectives.base import Context, Objective
from treadle.training.objectives.choice import OBJECTIVES
from treadle.training.worker import Worker


class Several(Objective):
    def loss(self, output):
        size = output.hidden.square()[:, :5].mean(-1)
        output.record("size", size)
        confidence = output.log_probs().exp()
        return 2 * super().loss(output) + output.sum(size) - 3 * output.sum(confidence)


class WithEverything(Several):
    def loss(self, output):
        weighted = output.cross_entropy(output.array("weight"))
        output.cross_entropy()  # A loss that is left unused adds no gradient.
        by_row = output.row_sums(output.log_probs(temperature=2.0))
        pairs = sum((by_row[a] - by_row[b]).tanh() for a, b in output.batch.groups)
        of_block = output.sum(output.auxiliary("first")[0].square())
        return super().loss(output) + weighted + pairs + of_block


def plain_loss(model, row, seen):
    """Its part of `WithEverything`, and its summed log-probability."""
    counts, ids = row.targets >= 0, torch.from_numpy(row.targets[row.targets >= 0])
    hidden = model.hidden(torch.from_numpy(row.tokens)[None])[0, counts]
    losses = F.cross_entropy(model.logits(hidden), ids, reduction="none")
    weights = torch.from_numpy(row.arrays["weight"][counts])
    total = (2 + weights) * losses + hidden.square()[:, :5].mean(-1) - 3 * (-losses).exp()
    total = total + seen[-1][0, counts].square()
    return total.sum(), -F.cross_entropy(model.logits(hidden) / 2, ids, reduction="sum")


def random_row(random):
    length = random.integers(3, 33)
    targets = np.where(random.random(length) < 0.3, IGNORED, random.integers(50, size=length))
    weight = random.normal(size=length).astype(np.float32)
    return Row(random.integers(50, size=length), targets, arrays={"weight": weight})


@pytest.mark.parametrize("sequences", [1, 16])
@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=pytest.mark.external)])
def test_a_loss_of_many_terms_has_the_gradients_of_plain_autograd(
    tmp_path, monkeypatch, sequences, fused
):
    monkeypatch.setattr("treadle.model.loss.chunk_rows", lambda *_: 16)
    recipe, random = tiny_recipe(tmp_path, ["model.heads=2"]), np.random.default_rng(0)
    rows = [replace(random_row(random), partners=(random_row(random),)) for _ in range(5)]
    torch.manual_seed(0)
    plain, model, seen = Decoder(recipe.model.shape(50)), Decoder(recipe.model.shape(50)), []
    for parameter in plain.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    model.load_state_dict(plain.state_dict())
    Kernels(blocked_attention=fused, fused=fused).install(model)
    plain.blocks[0].register_forward_hook(lambda _, __, x: seen.append(x[..., 0]))
    model.blocks[0].register_forward_hook(lambda _, __, x: (x, {"first": x[..., 0]}))
    expected = 0
    for row in rows:
        (first, a), (second, b) = (plain_loss(plain, member, seen) for member in row.group)
        expected += first + second + (a - b).tanh()
    expected /= sum(np.count_nonzero(each.targets >= 0) for row in rows for each in row.group)
    expected.backward()

    world, readers = World(torch.device("cpu")), DataParallelRanks(range(1), 1)
    objective = WithEverything(Context(recipe, model, world, readers))
    work = objective.plan_step(StepRows.of(1, [rows], Packing(32, sequences)))
    assert len(work.passes) == 1 if sequences == 16 else len(work.passes) > 2
    loss = Worker(model, [], [], objective, [], readers, world).accumulate(work)
    torch.testing.assert_close(loss[0], expected)
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-5, rtol=1e-4)


@given(
    st.lists(st.lists(st.integers(1, 40), min_size=2, max_size=3), min_size=1), st.integers(1, 4)
)
def test_a_group_stays_in_one_batch(lengths, size):
    groups = [
        [Row(np.full(n, 1 + 3 * g + m), np.zeros(n, int)) for m, n in enumerate(group)]
        for g, group in enumerate(lengths)
    ]
    rows = [replace(first, partners=tuple(others)) for first, *others in groups]
    found = []
    for batch in lay_out([*rows, rows[0]], 40, size):
        assert len(batch.tokens) <= size or len(batch.groups) == 1
        laid = np.concatenate([row.tokens for row in batch.rows])
        assert batch.tokens[batch.targets >= 0].tolist() == laid.tolist()
        found += [[batch.rows[place].tokens[0] for place in group] for group in batch.groups]
    assert found == [[row.tokens[0] for row in group] for group in [*groups, groups[0]]]


def test_added_terms_and_their_metrics_do_not_depend_on_the_layout(tmp_path, monkeypatch):
    monkeypatch.setitem(OBJECTIVES, "next_token", Several)
    base = tiny_recipe(tmp_path, ["train.steps=3", "train.batch_size=3"])
    gossip = ["train.batch_size=4", "gossip.workers=2"]
    layouts = {"shard": ["parallel.shard=2", "train.micro_batch_size=1"], "gossip": gossip}
    layouts["tensor"] = ["parallel.tensor=2"]
    for name, keys in layouts.items():
        (tmp_path / f"{name}.yaml").write_text(base.with_overrides(keys).to_yaml())
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    subprocess.run([*torchrun, __file__, *tmp_path.glob("*.yaml")], check=True)
    treadle.train(base, tmp_path / "one")
    treadle.train(base.with_overrides(gossip), tmp_path / "packed")
    for run, other in [("shard", "one"), ("tensor", "one"), ("gossip", "packed")]:
        for key in ("loss", "grad_norm", "size", "full_val_loss"):
            expected = metrics(tmp_path / other, key)
            assert expected
            assert metrics(tmp_path / run, key) == pytest.approx(expected, rel=1e-4), (run, key)
    assert metrics(tmp_path / "one", "loss")[0] > 2 * metrics(tmp_path / "one", "full_val_loss")[0]


if __name__ == "__main__":
    OBJECTIVES["next_token"] = Several
    for file in map(Path, sys.argv[1:]):
        treadle.train(treadle.Recipe.load(file), file.with_suffix(""))
