"""The three example plug-ins, together: on several processes, resumed, and in campaigns."""

import re
import shutil

import pytest
import torch

import treadle
from support.campaigns import tiny_campaign
from support.plugins import ALL_THREE, EXAMPLES, plugin_flags, write_recipe
from support.runs import assert_identical, metrics, tensors
from support.searches import write_search
from support.tiny import tiny_recipe
from treadle.plugins.registry import load_plugins

FLAGS = plugin_flags(*EXAMPLES)
SHORT = ["train.steps=6", "train.micro_batch_size=1"]


@pytest.fixture
def recipe(tmp_path):
    return write_recipe(tiny_recipe(tmp_path, SHORT), tmp_path)


def test_two_sharded_processes_give_the_losses_of_one_and_resume_exactly(cli, recipe, tmp_path):
    def train(name, *more):
        return cli("train", recipe, *ALL_THREE, *FLAGS, "--out", tmp_path / name, *more).code

    assert train("one") == 0
    assert (train("one-resumed", "--stop-at", 3), train("one-resumed")) == (75, 0)
    assert_identical(tmp_path / "one-resumed", tmp_path / "one")

    two = ("parallel.shard=2", "train.recompute_every=1", "--nproc", 2)
    assert train("two", *two) == 0
    assert (train("two-resumed", *two, "--stop-at", 3), train("two-resumed", *two)) == (75, 0)
    assert_identical(tmp_path / "two-resumed", tmp_path / "two")
    for key in ("loss", "val_loss", "grad_norm", "state_penalty"):
        alone = metrics(tmp_path / "one", key)
        assert metrics(tmp_path / "two", key) == pytest.approx(alone, rel=1e-5), key
        assert alone
    ours, theirs = tensors(tmp_path / "one"), tensors(tmp_path / "two")
    for key in (key for key in ours if "momentum" in key):
        torch.testing.assert_close(ours[key], theirs[key], rtol=1e-3, atol=1e-6)


def test_each_one_and_each_of_their_options_counts(tmp_path):
    load_plugins(EXAMPLES)
    changes = [[], ["optimizer.beta2=0.5"], ["model.block.power=3"], ["objective.strength=1"]]
    variants = [[*ALL_THREE, *change] for change in changes]
    variants += [[other for other in ALL_THREE if other != left_out] for left_out in ALL_THREE]
    norms = set()
    for number, overrides in enumerate(variants):
        treadle.train(tiny_recipe(tmp_path, overrides), tmp_path / str(number), stop_at=4)
        norms.add(tuple(metrics(tmp_path / str(number), "grad_norm")))
    assert len(norms) == len(variants)


def test_a_campaign_sweeps_an_option_and_notices_a_change(cli, tmp_path):
    flags = plugin_flags(*(shutil.copy(file, tmp_path) for file in EXAMPLES))
    grid = {"objective.strength": [0, 1]}
    file, out = tiny_campaign(tmp_path, grid=grid, horizons={"steps": [5, 8]}), tmp_path / "out"
    command = ("campaign", "run", file, *ALL_THREE, *flags, "--out", out)
    assert cli(*command).code == 0
    trained = {run: treadle.Recipe.load(run / "recipe.yaml") for run in out.glob("runs/*")}
    assert len(trained) == 4
    (run,) = (
        run
        for run, recipe in trained.items()
        if (recipe.objective.strength, recipe.train.steps) == (1, 8)
    )
    assert cli("train", run / "recipe.yaml", *flags, "--out", tmp_path / "alone").code == 0
    weights = "model/model.safetensors"
    assert (run / weights).read_bytes() == (tmp_path / "alone" / weights).read_bytes()
    for without_plugins in ("status", "audit"):
        assert cli("campaign", without_plugins, out).code == 0

    with (tmp_path / "lion.py").open("a") as plugin:
        plugin.write("# An edit.\n")
    refused = cli(*command)
    assert refused.code == 2
    accepted = re.search(r"has changed.* add: (plugins.optimizer/lion=\S+)$", refused.err)[1]
    assert cli(*command, accepted, "--dry-run", "--json").json["reused_runs"] == 0


@pytest.mark.acceptance
def test_a_mixture_search_trains_with_them_and_notices_a_change(cli, tmp_path):
    flags = plugin_flags(*(shutil.copy(file, tmp_path) for file in EXAMPLES))
    search = write_search(tmp_path, [*ALL_THREE, "train.steps=4"], rounds=[8])
    command = ("mix", "search", search, *flags, "--out", tmp_path / "out")
    assert cli(*command).code == 0
    runs = list(tmp_path.glob("out/runs/*"))
    assert len(runs) > 8
    assert all(len(treadle.Recipe.load(run / "recipe.yaml").plugins) == 3 for run in runs)
    with (tmp_path / "lion.py").open("a") as plugin:
        plugin.write("# An edit.\n")
    assert "another version of a plug-in" in cli(*command).err
