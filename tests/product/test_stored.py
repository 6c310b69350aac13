"""What earlier versions wrote opens, and goes on as it would have then. See support/stored.py."""

import json
from pathlib import Path

import pytest

import treadle
from support.runs import metrics
from support.stored import ARCHIVES, LONGER_CAMPAIGN, VERSIONS, unpack
from treadle.campaign.trials.folder import CampaignFolder


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.name)
def expected(request, tmp_path, monkeypatch):
    monkeypatch.chdir(unpack(request.param, tmp_path))
    return json.loads(Path("expected.json").read_text())


def test_the_newest_archive_has_todays_formats(tmp_path):
    stored = json.loads((unpack(ARCHIVES[-1], tmp_path) / "expected.json").read_text())
    assert stored["versions"] == VERSIONS


def test_stopped_runs_resume(cli, expected):
    for name, losses in expected["runs"].items():
        resumed = cli("train", f"{name}.yaml", "--out", name)
        assert resumed.code == 0, resumed.err
        assert "Continuing from" in resumed.err
        for key, values in losses.items():
            assert metrics(Path(name), key) == pytest.approx(values, abs=1e-4), (name, key)


def test_a_finished_run_is_done_and_its_model_is_the_same(cli, expected):
    again = cli("train", "base.yaml", "--out", "base")
    assert (again.code, "already finished" in again.err) == (0, True)
    for model in ("base/model", "base/checkpoints/step-6"):
        scores = treadle.evaluate(
            model, [{"name": "loss", "path": "target.jsonl", "seq_len": 48}], precision="fp32"
        )
        assert [scores["loss"]["loss"]] == pytest.approx(
            metrics(Path("base"), "eval/loss/loss"), abs=1e-4
        )
    assert cli("report", "base", "plain", "--out", "both.html").code == 0


def test_token_files_are_those_that_are_written_today(cli, expected):
    assert cli("prepare", "text.jsonl", "--tokenizer", "tokenizer", "--out", "anew").code == 0
    stored, anew = (
        cli("inspect", name, "--show", 40, "--json").json for name in ("tokens", "anew")
    )
    assert stored["count"] == 40
    assert stored["samples"] == anew["samples"]


def test_a_campaign_is_extended_from_its_checkpoints(cli, expected):
    assert cli("campaign", "audit", "campaign").code == 0
    longer = cli(*LONGER_CAMPAIGN)
    assert longer.code == 0, longer.err
    receipts = CampaignFolder(Path("campaign")).read_receipts().values()
    assert sorted((r.steps, bool(r.parent)) for r in receipts) == [(4, False)] * 2 + [(8, True)] * 2
    winners = cli("campaign", "status", "campaign", "--json").json["winners"]
    for winner, then in zip(winners, expected["winners"], strict=True):
        assert winner["settings"] == then["settings"]
        assert winner["val_loss"] == pytest.approx(then["val_loss"], abs=1e-4)
    assert cli("campaign", "report", "campaign").code == 0


def test_a_search_keeps_its_choice_and_trains_only_a_further_seed(cli, expected):
    folder, values = CampaignFolder(Path("search")), json.loads(Path("search.yaml").read_text())
    before = set(folder.receipted())
    Path("search.yaml").write_text(json.dumps(values | {"confirm": {"seeds": [1, 2, 3]}}))
    result = cli("mix", "search", "search.yaml", "--out", "search", "--json").json
    assert result["best"] == pytest.approx(expected["best"])
    assert [name[-5:] for name in set(folder.receipted()) - before] == ["seed3"] * 3
