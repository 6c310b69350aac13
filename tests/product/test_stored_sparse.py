"""What the first edition began goes on with its defaults, from the user's own files.

The project has moved since. See support/stored_sparse.py.
"""

import json
from pathlib import Path

import pytest

from support.runs import metrics
from support.stored import unpack
from support.stored_sparse import ARCHIVE, CAMPAIGN, FINISHED, RUNS, SEARCH
from treadle.campaign.trials.folder import CampaignFolder
from treadle.reports.run_data import read_runs


@pytest.fixture
def expected(tmp_path, monkeypatch):
    monkeypatch.chdir(unpack(ARCHIVE, tmp_path))
    return json.loads(Path("expected.json").read_text())


def assert_as_expected(out, result, then):
    assert metrics(Path(out), "lr") == then["lr"]
    assert metrics(Path(out), "loss") == pytest.approx(then["loss"], abs=1e-4)
    assert result["val_loss"] == pytest.approx(then["val_loss"], abs=1e-4)
    assert result["model_step"] == then["model_step"]


@pytest.mark.parametrize("name", RUNS)
def test_a_stopped_run_goes_on_to_the_same_result(cli, expected, name):
    resumed = cli(*RUNS[name], "--out", name, "--json")
    assert resumed.code == 0, resumed.err
    assert "Continuing from" in resumed.err
    assert "Changed" not in resumed.err
    assert_as_expected(name, resumed.json, expected["runs"][name])


def test_a_branch_has_the_defaults_of_the_run_that_it_continues(cli, expected):
    branch = cli(*RUNS["muon"], "--out", "branch", "--continue-from", "muon", "--json")
    assert_as_expected("branch", branch.json, expected["runs"]["muon"])


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_run_is_done(cli, expected, name):
    again = cli(*FINISHED[name], "--out", name)
    assert (again.code, "already finished" in again.err) == (0, True), again.err
    (run,) = read_runs([Path(name)])
    assert (run.having("val_loss"), run.last("full_val_loss")) == ([], run.result.val_loss)


@pytest.mark.parametrize(("name", "command"), [("campaign", CAMPAIGN), ("search", SEARCH)])
def test_stopped_trials_go_on_under_the_same_names(cli, expected, name, command):
    folder = CampaignFolder(Path(name))
    assert 0 < len(folder.receipted()) < len(folder.requested())
    resumed = cli(*command, "--out", name, "--json")
    assert resumed.code == 0, resumed.err
    losses = {name: receipt.val_loss for name, receipt in folder.read_receipts().items()}
    if name == "search":  # Rounding may differ here, and the chosen weights are in those names.
        assert resumed.json["best"] == pytest.approx(expected["best"], abs=1e-3)
        losses, expected[name] = (
            {key: loss for key, loss in one.items() if not key.startswith("chosen")}
            for one in (losses, expected[name])
        )
    assert losses == pytest.approx(expected[name], abs=1e-4)
