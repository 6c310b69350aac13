"""Names that may be a folder or a hub id, and the advice for a missing extra."""

import sys

import huggingface_hub
import pytest

from support.questions import sums, write_csv, write_model


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """The names that the hub is asked for, by a client that finds none."""
    asked = []

    def snapshot_download(name, *, local_files_only, **_):
        asked.extend([] if local_files_only else [name])
        raise OSError("not found")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(
        huggingface_hub.HfApi, "dataset_info", lambda _, name, **k: asked.append(name)
    )
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    write_model(tmp_path / "runs" / "first")
    write_csv(tmp_path / "qa.csv", sums(3))
    return asked


@pytest.mark.parametrize(
    "command",
    [
        ["generate", "runs/frist", "Once"],
        ["inspect", "qa.csv", "--model", "runs/frist"],
        ["finetune", "runs/first", "runs/frist", "--out", "out"],
    ],
    ids=["model", "tokenizer", "data"],
)
def test_a_mistyped_folder_is_not_looked_for_on_the_hub(command, downloads, cli):
    outcome = cli(*command)
    assert (outcome.code, downloads) == (2, [])
    assert "There is no folder runs/frist. Did you mean runs/first?" in outcome.err


def test_a_name_that_is_neither_says_both(downloads, cli):
    outcome = cli("generate", "rnus/first", "Once")
    assert (outcome.code, downloads) == (2, ["rnus/first"])
    assert "There is no folder rnus/first, and the Hugging Face hub" in outcome.err


def test_a_missing_extra_gives_a_command_that_needs_no_clone(tmp_path, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    (tmp_path / "qa.xlsx").touch()
    assert cli("inspect", tmp_path / "qa.xlsx").err.endswith("Run: pip install openpyxl\n")
