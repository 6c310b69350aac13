"""Campaigns over several sizes of model."""

import csv
import json
import math
import random
import re
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from support.campaigns import tiny_campaign
from support.tiny import write_corpus
from treadle.campaign.grid.definition import Campaign, Race
from treadle.campaign.grid.layout import lay_out
from treadle.campaign.grid.policies import Policy
from treadle.campaign.grid.simulation import simulate
from treadle.campaign.grid.space import value_label
from treadle.campaign.report.summary import summarise
from treadle.campaign.trials.folder import CampaignFolder
from treadle.cli.main import main

SMALL, LARGE = "width 16, 1 layer", "width 48, 2 layers"
MODELS = [{"width": 48, "layers": 2, "ffn": 64}, {"width": 16, "layers": 1, "ffn": 32}]
RATES = [1e-4, 1e-2]


def space_of(folder, grid, **keys):
    file = tiny_campaign(folder, grid=grid, **keys)
    return lay_out(Campaign.load(file), file).space


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("grid", "sizes", "tuned"),
    [
        ({"model.qk_norm": [False, True]}, ["width 32, 2 layers"], ["model.qk_norm"]),
        ({"model.ffn": [96, 64]}, [f"width 32, 2 layers, ffn {n}" for n in (64, 96)], []),
        (
            {"model.experts": [None, {"count": 4, "active": 2}], "optimizer.lr": RATES},
            ["width 32, 2 layers", "width 32, 2 layers, 2 of 4 experts"],
            ["optimizer.lr"],
        ),
        ({"model": [*MODELS, MODELS[0] | {"qk_norm": True}]}, [SMALL, LARGE], ["model"]),
    ],
)
def test_what_is_a_size_and_what_is_a_setting(tmp_path, grid, sizes, tuned):
    space = space_of(tmp_path, grid)
    assert (list(space.sizes), space.tuned_keys) == (sizes, tuned)


@pytest.mark.parametrize("name", ["full", "lr_ceiling", "race"])
def test_each_size_fares_as_in_a_campaign_of_its_own(tmp_path, name):
    rates, policy = {"optimizer.lr": [1e-3, 2e-3, 4e-3, 8e-3]}, Policy(name, Race(keep_at_least=2))
    keys = {"seeds": [1, 2], "horizons": {"steps": [10, 20, 40]}}
    together = space_of(tmp_path, rates | {"model.width": [64, 32]}, **keys)
    apart = [space_of(tmp_path, rates | {"model.width": [width]}, **keys) for width in (32, 64)]

    def outcome(space, landscape):
        def loss(point):
            rng = random.Random(f"{landscape} {space.describe(point)}")
            floor = 100 / space.settings[point.setting]["model.width"]
            return rng.gauss(floor, 0.01) if rng.random() > 0.1 else math.inf

        progress = simulate(space, policy, loss)
        winners = summarise(progress, policy).winners
        runs = {space.describe(point): tokens for point, tokens in progress.tokens.items()}
        return runs, [vars(winner) | {"size": None} for winner in winners]

    for landscape in range(20):
        (small_runs, small), (large_runs, large) = (outcome(one, landscape) for one in apart)
        assert outcome(together, landscape) == (small_runs | large_runs, small + large)


def test_sizes_compete_if_asked_to_and_in_a_campaign_of_the_first_edition(tmp_path):
    assert list(space_of(tmp_path, {"model": MODELS}, by_size=False).arms) == [None]
    file = tiny_campaign(tmp_path, grid={"model": MODELS})
    campaign = Campaign.load(file)
    assert list(lay_out(campaign.in_edition(1, campaign.base_recipe()), file).space.arms) == [None]


def test_a_section_is_labelled_by_what_tells_it_apart():
    among = [None, {"a": 1, "b": {"c": 2}}, {"a": 1, "b": {"c": 3}}, {"a": 1}]
    assert [value_label(value, among) for value in among] == ["null", "b.c=2", "b.c=3", "a=1"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sizes")
    other = {"data.sources.other.path": str(write_corpus(folder / "other.jsonl", seed=1))}
    grid = {"model": MODELS, "optimizer.lr": RATES}
    file = tiny_campaign(folder, other, grid=grid, policy="race", race={"keep_at_least": 1})
    assert main(["campaign", "run", str(file), "--out", str(folder / "out")]) == 0
    return file


@pytest.fixture
def folder(trained, tmp_path):
    return CampaignFolder(shutil.copytree(trained.parent / "out", tmp_path / "copy"))


def test_status_names_a_winner_for_each_size_and_keeps_its_checkpoints(cli, trained, folder):
    status = cli("campaign", "status", folder.path, "--json").json
    winners = [(w["size"], w["horizon"], w["on_edge"]) for w in status["winners"]]
    edges = {10: {"optimizer.lr": "highest"}, 20: {"optimizer.lr": "only"}}
    assert winners == [(size, h, edge) for size in (SMALL, LARGE) for h, edge in edges.items()]
    assert list(status["best_runs"]) == [SMALL, LARGE]
    assert status["best_run"] == status["best_runs"][LARGE]
    for winner in status["winners"][1::2]:
        run = Path(status["best_runs"][winner["size"]])
        assert 20 in folder.run(run.name).checkpoint_steps()
        tensors = [t for file in run.glob("model/*.safetensors") for t in load_file(file).values()]
        assert winner["parameters"] == sum(tensor.size for tensor in tensors)
        model = winner["settings"]["model"]
        per_token = 6 * sum(tensor.size for tensor in tensors if tensor.ndim == 2)
        per_token += 12 * model["layers"] * model["width"] * 32
        assert winner["flops"] == pytest.approx(20 * 4 * 32 * per_token, rel=0.01)
    text = cli("campaign", "status", folder.path).out
    assert f"Best run of {SMALL}: " in text
    assert "{" not in text
    assert cli("campaign", "audit", folder.path).code == 0
    dry = cli("campaign", "run", trained, "--dry-run", "--json").json
    assert [row["size"] for row in dry["horizons"]] == [SMALL, SMALL, LARGE, LARGE]


def test_the_report_has_the_sizes_their_costs_and_each_sources_loss(cli, trained, folder):
    assert cli("campaign", "report", folder.path, trained.parent / "out").code == 0
    page = (folder.path / "report.html").read_text(encoding="utf-8")
    titles = re.findall("<figcaption>(.*?)</figcaption>", page)
    assert titles[:2] == ["val_loss against compute", "The best optimizer.lr"]
    assert "The last winner of each size, seed 1: the last third" in titles
    assert "&quot;" not in page
    runs = read_csv(folder.path / "runs.csv")
    for row in runs:
        losses = folder.run(row["run"]).read_result().val_losses
        assert {name: float(row[f"val_loss/{name}"]) for name in ("text", "other")} == losses
    shared = ["model", "horizon", "val_loss", "parameters", "flops", "val_loss/other"]
    for name in ("winners", "rankings"):
        rows = read_csv(folder.path / f"{name}.csv")
        assert {row["size"] for row in rows} == {SMALL, LARGE}
        assert all(
            [row[k] for k in shared] in [[r[k] for k in shared] for r in runs] for row in rows
        )
    pairs = read_csv(folder.path / "comparison.csv")
    assert [pair["size"] for pair in pairs if pair["pairing"] == "winners"] == [SMALL, LARGE] * 2
    replayed = cli("campaign", "replay", trained, folder.path / "runs.csv", "--json").json
    assert replayed["winners"] == cli("campaign", "status", folder.path, "--json").json["winners"]


def test_a_grid_that_recorded_no_costs_gets_them_from_its_runs(cli, folder):
    assert cli("campaign", "report", folder.path).code == 0
    runs = read_csv(folder.path / "runs.csv")
    stored = json.loads(folder.grid.read_text())
    del stored["space"]["sizes"]
    for cell in (cell for row in stored["space"]["cells"] for cell in row):
        del cell["parameters"], cell["flops"]
    folder.grid.write_text(json.dumps(stored))
    assert cli("campaign", "report", folder.path).code == 0
    assert read_csv(folder.path / "runs.csv") == runs
    assert [row["horizon"] for row in read_csv(folder.path / "winners.csv")] == ["10", "20"]
