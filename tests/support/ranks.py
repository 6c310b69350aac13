"""Runs of several processes, which a test interrupts and compares with an undisturbed one."""

import os
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.slurm import wait_until
from support.tiny import tiny_recipe
from treadle.run_folder import RunFolder
from treadle.training.run import train


@dataclass
class Traps:
    """See traps/sitecustomize.py. A place is `step`, `validation` or `save`."""

    folder: Path

    @classmethod
    def install(cls, folder, monkeypatch):
        folder.mkdir()
        monkeypatch.setenv("TRAPS", str(folder))
        monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent / "traps"), prepend=os.pathsep)
        return cls(folder)

    def hold(self, rank, place, step):
        """Hold a rank until it gets a signal. The returned function waits for that rank's pid."""
        trap = self.folder / f"{rank}-{place}-{step}"
        trap.touch()

        def caught():
            sprung = Path(f"{trap}.sprung")
            wait_until(sprung.exists, f"rank {rank} to reach {place} {step}")
            return int(sprung.read_text())

        return caught

    def fill_disk(self, rank, step):
        (self.folder / f"{rank}-save-{step}").write_text("disk full")


@dataclass
class Reference:
    """Twenty steps in one process, with a checkpoint every four."""

    recipe: Path
    run: RunFolder

    @classmethod
    def train(cls, folder):
        overrides = ["train.steps=20", "checkpoint.every=4", "checkpoint.keep=1", "eval.every=5"]
        recipe = folder / "recipe.yaml"
        recipe.write_text(tiny_recipe(folder, overrides).to_yaml())
        train(recipe, folder / "run")
        return cls(recipe, RunFolder(folder / "run"))

    def assert_matched_by(self, out):
        expected, actual = self.run.read_metrics(), RunFolder(out).read_metrics()
        assert [line["step"] for line in actual] == list(range(1, 21))
        for key in ("loss", "val_loss", "lr", "tokens"):
            values = [line.get(key) for line in expected]
            assert [line.get(key) for line in actual] == pytest.approx(values, abs=1e-4), key
        result = RunFolder(out).read_result()
        assert result.status == "finished"
        assert result.val_loss == pytest.approx(self.run.read_result().val_loss, abs=1e-4)
