"""When checkpoints are written, by whom, and which are left alone."""

import json
import os
import shutil
import stat
import subprocess
import sys
from types import SimpleNamespace

import pytest

import treadle
from support.runs import assert_identical, tensors
from support.tiny import tiny_recipe
from treadle.run_folder import RunFolder
from treadle.training.hooks.checkpointing import Checkpointer

OFTEN = {"checkpoint.every": 2, "checkpoint.keep": 1, "schedule.name": "cosine"}

SLOW_RANK = """
import json, sys, time, treadle
from treadle.checkpoint import writer
save_file, told = writer.save_file, []

def slow(tensors, file):
    if file.name == "rank-00001.safetensors":
        time.sleep({"2": 0.3, "12": 7}.get(file.parent.name.split("-")[1].split(".")[0], 0))
    save_file(tensors, file)

class Listener(treadle.Hook):
    def on_start(self, run):
        self.file = run.folder.path.with_name(f"told-{run.rank}.json")
    def on_step(self, report):
        self.step = report.step
    def on_checkpoint(self, step, path):
        told.append([step, self.step])
        self.file.write_text(json.dumps(told))

writer.save_file = slow
sys.exit(treadle.train(sys.argv[1], sys.argv[2], hooks=[Listener()]).status != "finished")
"""


def test_replicas_share_a_save_that_outlasts_the_timeout(tmp_path):
    changes = {"parallel.replicate": 2, "parallel.timeout": 4, "checkpoint.keep_at": [2]}
    (tmp_path / "recipe.yaml").write_text(tiny_recipe(tmp_path, changes).to_yaml())
    (tmp_path / "job.py").write_text(SLOW_RANK)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, "job.py", "recipe.yaml", "run"], cwd=tmp_path, check=True)

    last = RunFolder(tmp_path / "run").checkpoint(12)
    first, second = (file.stat().st_size for file in sorted(last.glob("rank-*")))
    assert first == pytest.approx(second, rel=0.1)
    assert first + second < 1.2 * sum(4 * x.numel() for x in tensors(tmp_path / "run").values())
    told = [json.loads((tmp_path / f"told-{rank}.json").read_text()) for rank in range(2)]
    assert told[0] == told[1]
    assert [step for step, _ in told[0]] == [2, 9, 12]  # 9 precedes the decay.


def test_by_default_a_crash_costs_a_quarter_of_an_hour(tmp_path, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 60 * minutes)
    monkeypatch.setattr("treadle.training.hooks.checkpointing.time", clock)
    minutes, saved = 0, []

    class FourMinuteSteps(treadle.Hook):
        def on_step(self, report):
            nonlocal minutes
            minutes += 4

        def on_checkpoint(self, step, path):
            saved.append(step)

    save = Checkpointer.save
    monkeypatch.setattr(Checkpointer, "save", lambda self, **_: save(self, in_background=False))
    recipe = tiny_recipe(tmp_path, {"schedule.name": "cosine", "logging.every": 100})
    treadle.train(recipe, tmp_path / "timed", hooks=[FourMinuteSteps()])
    assert saved == [5, 10, 12]
    treadle.train(recipe.with_overrides(["checkpoint.interval=null"]), tmp_path / "untimed")
    assert RunFolder(tmp_path / "untimed").checkpoint_steps() == [12]
    assert_identical(tmp_path / "timed", tmp_path / "untimed")


def test_a_linked_checkpoint_resumes_and_is_never_pruned(tmp_path):
    recipe, run = tiny_recipe(tmp_path, OFTEN), RunFolder(tmp_path / "run")
    treadle.train(recipe, tmp_path / "whole")
    treadle.train(recipe, run.path, stop_at=4)
    archive = shutil.move(run.checkpoint(4), tmp_path / "archive")
    run.checkpoint(4).symlink_to(archive)
    (run.checkpoints / ".step-2.removed").symlink_to(archive)  # As a failed pruning leaves it.
    before = sorted(archive.rglob("*"))
    assert treadle.train(recipe, run.path).status == "finished"
    assert_identical(run.path, tmp_path / "whole")
    assert sorted(archive.rglob("*")) == before
    assert run.checkpoint_steps() == [4, 12]


def test_a_checkpoint_that_holds_a_file_of_the_users_is_not_pruned(tmp_path):
    recipe, run = tiny_recipe(tmp_path, OFTEN), RunFolder(tmp_path / "run")
    treadle.train(recipe, run.path, stop_at=4)
    (run.checkpoint(4) / "notes.txt").write_text("The one for the paper.")
    treadle.train(recipe, run.path, stop_at=6)
    (run.checkpoint(6) / ".DS_Store").touch()
    treadle.train(recipe, run.path)
    assert run.checkpoint_steps() == [4, 12]


@pytest.mark.parametrize(("umask", "mode"), [(0o002, 0o664), (0o077, 0o600)])
def test_every_file_of_a_run_follows_the_umask(tmp_path, umask, mode):
    earlier = os.umask(umask)
    try:
        treadle.train(tiny_recipe(tmp_path), tmp_path / "run")
    finally:
        os.umask(earlier)
    files = [file for file in (tmp_path / "run").rglob("[!.]*") if file.is_file()]
    assert {file: stat.S_IMODE(file.stat().st_mode) for file in files} == dict.fromkeys(files, mode)
