"""A campaign that is run again with another metric, or with other benchmarks."""

import shutil

import pytest

from support.campaigns import tiny_campaign
from support.evals import hellaswag_rows, write_rows
from support.tiny import write_corpus
from treadle.campaign.trials.folder import CampaignFolder
from treadle.cli.main import main

METRIC = "eval/loss:web/loss"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    for seed, name in enumerate(("web", "code"), 1):
        write_corpus(folder / f"{name}.jsonl", documents=3, seed=seed)
    tasks = {"eval.tasks": [f"loss={folder / name}.jsonl" for name in ("web", "code")]}
    file = tiny_campaign(folder, tasks, horizons={"steps": [10]}, metric=METRIC)
    assert main(["campaign", "run", str(file), "--out", str(folder / "out")]) == 0
    return file


@pytest.fixture
def folder(finished, tmp_path):
    return CampaignFolder(shutil.copytree(finished.parent / "out", tmp_path / "out"))


@pytest.fixture
def run_again(cli, finished, folder):
    return lambda *more: cli("campaign", "run", finished, *more, "--out", folder.path, "--json")


def test_a_winner_keeps_its_checkpoints_through_another_ranking(cli, folder, run_again):
    def checkpoints():
        return {name: folder.run(name).checkpoint_steps() for name in folder.receipted()}

    before = checkpoints()
    [winner] = run_again().json["winners"]
    for _ in range(2):
        assert run_again("maximize=true").json["winners"][0]["settings"] != winner["settings"]
        assert checkpoints() == before
    assert any(10 in steps for steps in before.values())
    assert cli("campaign", "audit", folder.path).code == 0


def test_a_metric_that_the_runs_lack_is_refused_and_changes_nothing(
    cli, folder, run_again, tmp_path
):
    before = folder.grid.read_bytes(), folder.rankings.read_bytes()
    swag = write_rows(tmp_path / "swag.jsonl", hellaswag_rows(4))
    added = run_again(f"eval.tasks=[hellaswag={swag}]", "metric=eval/hellaswag/acc")
    assert (added.code, "trained without hellaswag" in added.err) == (2, True)
    slip = run_again("metric=eval/loss:web/acc")
    assert (slip.code, METRIC in slip.err) == (2, True)
    assert (folder.grid.read_bytes(), folder.rankings.read_bytes()) == before
    assert cli("campaign", "status", folder.path).code == 0


def test_new_runs_are_not_ranked_on_another_benchmark_than_the_old(finished, run_again, tmp_path):
    moved = shutil.copy(finished.parent / "web.jsonl", tmp_path / "moved.jsonl")
    task = f"name: loss, label: 'loss:web', path: {moved}"
    assert run_again(f"eval.tasks=[{{{task}}}]").code == 0

    more = "grid.optimizer.lr=[1e-3,1e-2,3e-2]"
    limited = run_again(f"eval.tasks=[{{{task}, limit: 1}}]", more)
    write_corpus(moved, documents=3, seed=3)
    edited = run_again(f"eval.tasks=[{{{task}}}]", more)
    for outcome in (limited, edited):
        assert (outcome.code, "other files or options" in outcome.err) == (2, True)
