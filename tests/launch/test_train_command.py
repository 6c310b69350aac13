import json
import shutil
import socket
import subprocess

import psutil
import pytest

from support.slurm import wait_until
from treadle.locks import LOCK_NAME, folder_lock, is_locked


def test_stopping_continuing_and_repeating(cli, reference, tmp_path):
    command = ("train", reference.recipe, "--out", tmp_path / "run", "--json")
    stopped = cli(*command, "--stop-at", 7)
    assert stopped.code == 75
    assert json.loads(stopped.out).items() >= {"status": "stopped", "steps": 7}.items()
    assert cli(*command, "--stop-at", 7, "--slurm").code == 75
    finished = cli(*command).json
    reference.assert_matched_by(tmp_path / "run")
    for launcher in ((), ("--nproc", 2), ("--slurm",)):
        again = cli(*command, *launcher)
        assert again.json == finished
        assert "already finished" in again.err
    assert not (tmp_path / "run" / "slurm").exists()


def test_continuing_another_run(cli, reference, tmp_path):
    assert cli("train", reference.recipe, "--out", tmp_path / "a", "--stop-at", 8).code == 75
    checkpoint = tmp_path / "a" / "checkpoints" / "step-8"
    done = cli("train", reference.recipe, "--out", tmp_path / "b", "--continue-from", checkpoint)
    assert f"Continuing from {checkpoint}" in done.err
    reference.assert_matched_by(tmp_path / "b")


def test_divergence_exits_with_1(cli, reference, tmp_path):
    done = cli("train", reference.recipe, "optimizer.lr=1e30", "--out", tmp_path / "run")
    assert done.code == 1
    assert done.out.startswith("Diverged")


@pytest.mark.parametrize("launcher", [("--nproc", 2), ("--slurm", "--nodes", 2)], ids=str)
@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (("optimizer.lrr=1",), "lr"),
        (("data.sources.text.path=absent.jsonl",), "absent.jsonl"),
        (("data.sources.text.field=body",), "body"),
        (("parallel.shard=3",), "parallel"),
        (("--continue-from", "nowhere"), "nowhere"),
        (("--stop-at", 0), "--stop-at"),
    ],
    ids=str,
)
def test_mistakes_are_found_before_anything_starts(
    cli, reference, tmp_path, monkeypatch, launcher, mistake, words
):
    monkeypatch.setattr("subprocess.Popen", None)
    done = cli("train", reference.recipe, *mistake, "--out", tmp_path / "run", *launcher)
    assert (done.code, done.out) == (2, "")
    assert words in done.err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--gpus", 8), "--gpus needs --slurm"),
        (("--dry-run",), "--dry-run needs --slurm"),
        (("--nproc", 0), "--nproc must be at least 1"),
        (("--slurm", "--mem", "8G"), "--sbatch=--mem"),
        (("--slurm", "--time", "4:00", "--grace", 300), "For hours, write 4:00:00"),
    ],
)
def test_flags_that_cannot_be_followed(cli, reference, tmp_path, flags, words):
    done = cli("train", reference.recipe, "--out", tmp_path / "run", *flags)
    assert done.code == 2
    assert words in done.err


def test_another_recipe_is_not_queued_for_a_runs_folder(cli, reference, tmp_path):
    out = shutil.copytree(reference.run.path, tmp_path / "run")
    done = cli("train", reference.recipe, "seed=1", "--out", out, "--slurm")
    assert done.code == 2
    assert "seed" in done.err


def test_nproc_refuses_a_folder_in_use(cli, reference, tmp_path, monkeypatch):
    monkeypatch.setattr("subprocess.Popen", None)
    with folder_lock(tmp_path / "run"):
        done = cli("train", reference.recipe, "--out", tmp_path / "run", "--nproc", 2)
    assert done.code == 2
    assert "in use" in done.err


def test_a_killed_holder_that_nobody_reaps_holds_nothing(tmp_path):
    with subprocess.Popen(["sleep", "600"]) as holder:
        (tmp_path / LOCK_NAME).write_text(f"{socket.gethostname()} {holder.pid}")
        was_locked = is_locked(tmp_path)
        holder.kill()
        wait_until(lambda: psutil.Process(holder.pid).status() == "zombie", "its death")
        assert (was_locked, is_locked(tmp_path)) == (True, False)


def test_nproc_inside_another_launcher_is_refused(cli, reference, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    done = cli("train", reference.recipe, "--out", tmp_path / "run", "--nproc", 2)
    assert done.code == 2
    assert "Leave out --nproc" in done.err


def test_without_slurm_the_error_says_where_to_go(cli, reference, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    done = cli("train", reference.recipe, "--out", tmp_path / "run", "--slurm")
    assert done.code == 2
    assert "login node" in done.err


def test_gpus_are_not_queued_for_a_torch_without_cuda(cli, reference, tmp_path, monkeypatch):
    monkeypatch.setattr("treadle.launch.slurm.options.metadata.version", lambda _: "2.13.0+cpu")
    monkeypatch.setenv("PATH", str(tmp_path))
    done = cli("train", reference.recipe, "--out", tmp_path / "run", "--slurm", "--gpus", 8)
    assert done.code == 2
    assert "error: This torch was built without CUDA" in done.err
    assert not (tmp_path / "run").exists()


def test_a_dry_run_prints_the_script_and_leaves_nothing(cli, reference, tmp_path):
    flags = "--partition a100 --account lab --nodes 2 --gpus 2 --cpus 6 --time 4h --dry-run"
    extra = ("--sbatch=--qos=long", "--sbatch", "--exclusive")
    done = cli(
        "train", reference.recipe, "--out", tmp_path / "run", "--slurm", *flags.split(), *extra
    )
    directives = {line[8:] for line in done.out.splitlines() if line.startswith("#SBATCH")}
    assert directives >= {
        *("--partition=a100", "--account=lab", "--nodes=2", "--gpus-per-node=2"),
        *("--ntasks-per-node=2", "--cpus-per-task=6", "--time=4:00:00", "--signal=B:USR1@300"),
        *("--qos=long", "--exclusive", "--requeue"),
    }
    assert "HF_HUB_OFFLINE=1" in done.out
    assert not (tmp_path / "run").exists()
