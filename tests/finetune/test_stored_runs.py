"""A fine-tuning run that the first edition stopped, whose file holds more than it read."""

import json
from pathlib import Path

import pytest

from support.questions import sums, write_csv
from support.runs import metrics
from support.stored import ARCHIVES, unpack


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(unpack(ARCHIVES[0], tmp_path))

    def add_column(name):
        rows = [(*pair, "Hm") for pair in sums(30)]
        write_csv(Path("sums.csv"), rows, ("question", "answer", name))

    return add_column


@pytest.mark.parametrize(
    ("column", "overrides"), [("author", []), ("input", ["data.sources.sums.ignore=input"])]
)
def test_a_run_whose_rows_are_unchanged_resumes_exactly(stored, cli, column, overrides):
    stored(column)
    resumed = cli("train", "lora.yaml", *overrides, "--out", "lora")
    assert (resumed.code, "Continuing from" in resumed.err) == (0, True)
    expected = json.loads(Path("expected.json").read_text())["runs"]["lora"]["loss"]
    assert metrics(Path("lora"), "loss") == pytest.approx(expected, abs=1e-4)


def test_a_run_whose_rows_were_wrong_says_so_and_its_checkpoints_load(stored, cli):
    stored("input")
    refused = cli("train", "lora.yaml", "--out", "lora")
    assert (refused.code, "made wrong rows" in refused.err) == (2, True)
    anew = ["model.from=lora/checkpoints/step-3", "train.steps=2", "--out", "anew"]
    assert cli("train", "lora.yaml", *anew).code == 0
