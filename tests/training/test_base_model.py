"""A base model is known by its weights, wherever it lies."""

import json
import shutil

import pytest

import treadle
from support.runs import assert_identical
from support.tiny import tiny_recipe
from treadle.checkpoint import reader as checkpoint_files
from treadle.errors import InputError
from treadle.files import seal
from treadle.formats.find import find_model
from treadle.run_folder import RunFolder


def from_base(project, base="base/model", **changes):
    return tiny_recipe(
        project, {"model": {"from": str(project / base)}, "tokenizer": None} | changes
    )


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    treadle.train(tiny_recipe(tmp_path / "project"), tmp_path / "project/base")
    return tmp_path / "project"


def forget_fingerprint(run):
    """As the first edition wrote its checkpoints."""
    for path in run.glob("checkpoints/*/manifest.json"):
        manifest = json.loads(path.read_text())
        del manifest["fingerprints"]["the base model"]
        path.write_text(json.dumps(seal(manifest)))


@pytest.mark.parametrize("edition", [1, 2])
@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_a_moved_project_goes_on(tmp_path, project, edition, move):
    whole = treadle.train(from_base(project, defaults=edition), project / "whole")
    treadle.train(from_base(project, defaults=edition), project / "run", stop_at=5)
    if edition == 1:
        forget_fingerprint(project / "run")
        forget_fingerprint(project / "whole")
    moved = tmp_path / "moved"
    move(project, moved)
    treadle.train(from_base(moved), moved / "run")
    assert_identical(moved / "run", moved / "whole")
    written = (moved / "whole/result.json").stat().st_mtime_ns
    assert treadle.train(from_base(moved), moved / "whole") == whole
    assert (moved / "whole/result.json").stat().st_mtime_ns == written


@pytest.mark.parametrize("stop_at", [5, None])
def test_other_weights_are_another_run(project, stop_at):
    treadle.train(from_base(project), project / "run", stop_at=stop_at)
    treadle.train(tiny_recipe(project, ["seed=1"]), project / "other")
    shutil.move(project / "base", project / "first")
    shutil.copytree(project / "other", project / "base")
    with pytest.raises(InputError, match="the base model has changed"):
        treadle.train(from_base(project), project / "run")
    shutil.rmtree(project / "base")
    shutil.move(project / "first", project / "base")
    forget_fingerprint(project / "run")
    with pytest.raises(InputError, match="which is another model"):
        treadle.train(from_base(project, "other/model"), project / "run")


def test_a_run_outlasts_the_progress_of_an_unfinished_base(project):
    base = tiny_recipe(project, ["checkpoint.keep=1"])
    treadle.train(base, project / "ongoing", stop_at=3)
    treadle.train(from_base(project, "ongoing"), project / "whole")
    treadle.train(from_base(project, "ongoing"), project / "run", stop_at=5)
    treadle.train(base, project / "ongoing")
    assert 3 not in RunFolder(project / "ongoing").checkpoint_steps()
    treadle.train(from_base(project, "ongoing"), project / "run")
    assert_identical(project / "run", project / "whole")


def test_ranks_share_the_checksums_of_a_base_checkpoint(project, monkeypatch):
    path, hashed, sha256 = project / "base/checkpoints/step-12", [], checkpoint_files.file_sha256
    monkeypatch.setattr(checkpoint_files, "file_sha256", lambda f: hashed.append(f) or sha256(f))
    for rank in range(3):
        find_model(path).weights(rank, 3)
    files = checkpoint_files.open_checkpoint(path).manifest.files
    assert sorted(hashed) == sorted(path / name for name in files)


def test_a_campaign_knows_its_base_by_its_weights(tmp_path, cli, project):
    def run(folder, *overrides):
        recipe = from_base(folder).with_overrides(["train.steps=2"]).to_dict()
        definition = {"recipe": recipe, "jobs": 1, "disk": {"reserve_gib": 0}}
        (folder / "c.json").write_text(json.dumps(definition))
        return cli("campaign", "run", folder / "c.json", *overrides, "--out", folder / "campaign")

    treadle.train(tiny_recipe(project, ["seed=1"]), project / "other")
    assert run(project).code == 0
    moved = project.rename(tmp_path / "moved")
    assert run(moved).code == 0
    assert len(list(moved.glob("campaign/runs/*"))) == 1
    refused = run(moved, f"model.from={moved / 'other/model'}")
    assert (refused.code, "or the base model has" in refused.err) == (2, True)
