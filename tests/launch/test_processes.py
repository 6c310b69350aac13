"""Two real ranks, and what can befall them. Each start costs some seconds of imports."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from types import SimpleNamespace

import psutil
import pytest

from support.slurm import wait_until
from treadle.checkpoint.reader import open_checkpoint
from treadle.launch import local
from treadle.run_folder import RunFolder

SHARDED = "parallel.shard=2"


@pytest.fixture
def run(tmp_path):
    return RunFolder(tmp_path / "run")


@pytest.fixture
def launch(reference, run):
    @contextmanager
    def running(*arguments):
        command = [
            "train",
            reference.recipe,
            *arguments,
            "--out",
            run.path,
            "--nproc",
            "2",
            "--json",
        ]
        with subprocess.Popen(
            [sys.executable, "-m", "treadle", *command],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        ) as launcher:
            try:
                yield launcher
            finally:
                launcher.kill()

    return running


@pytest.fixture
def finish(cli, reference, run):
    """Continue in this process, and compare with the run that nothing disturbed."""

    def finish_from(step):
        assert run.checkpoint_steps()[-1] == step
        open_checkpoint(run.checkpoint(step)).verify()
        done = cli("train", reference.recipe, "--out", run.path)
        assert f"Continuing from {run.checkpoint(step)}" in done.err
        reference.assert_matched_by(run.path)

    return finish_from


def failure(launcher, run):
    """The message of a failed job. Its pipes close only when every rank is gone."""
    _, errors = launcher.communicate()
    assert launcher.returncode == 1, errors
    assert "Traceback" not in errors
    result = run.read_result()
    assert result.status == "failed"
    assert result.reason in errors
    return result.reason


@pytest.mark.parametrize(
    ("target", "number", "place", "stops_after"),
    [
        ("launcher", signal.SIGTERM, "step", 5),
        pytest.param("rank", signal.SIGUSR2, "step", 5, marks=pytest.mark.external),
        ("group", signal.SIGTERM, "validation", 6),
        pytest.param("group", signal.SIGHUP, "step", 5, marks=pytest.mark.external),
    ],
)
def test_a_signal_saves_and_stops(launch, traps, finish, target, number, place, stops_after):
    """Seen in other trainers: a signal to the launcher ends the job unsaved."""
    caught = traps.hold(1, place, 5)
    with launch() as launcher:
        pids = {"rank": caught(), "launcher": launcher.pid, "group": -launcher.pid}
        os.kill(pids[target], number)
        out, errors = launcher.communicate()
    assert launcher.returncode == 75, errors
    assert json.loads(out)["steps"] == stops_after
    finish(stops_after)


@pytest.mark.external
def test_nothing_listens_beyond_loopback(launch, traps):
    caught = traps.hold(1, "step", 2)
    with launch() as launcher:
        caught()
        sockets = [
            each
            for rank in psutil.Process(launcher.pid).children()
            for each in rank.net_connections()
        ]
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}


@pytest.mark.external
def test_a_signal_during_start_up_is_not_lost(launch, finish):
    with launch() as launcher:
        wait_until(psutil.Process(launcher.pid).children, "a rank to start")
        os.killpg(launcher.pid, signal.SIGINT)
        _, errors = launcher.communicate()
    assert launcher.returncode == 75, errors
    finish(1)


@pytest.mark.external
def test_a_time_limit_counts_from_the_commands_start(cli, reference, run, monkeypatch, tmp_path):
    """The ranks see an hour gone by. A user's tokenize.py does not replace Python's, either."""
    monkeypatch.setattr(local, "time", SimpleNamespace(monotonic=lambda: time.monotonic() - 3600))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tokenize.py").write_text("raise SystemExit(9)")
    done = cli("train", reference.recipe, "train.time_limit=1h", "--out", run.path, "--nproc", 2)
    assert (done.code, run.checkpoint_steps()) == (75, [1])
    assert run.read_result().reason == "train.time_limit"


@pytest.mark.external
def test_a_rank_killed_during_a_save_is_named(launch, traps, run, finish):
    """Seen in other trainers: a kill during a save leaves no sound checkpoint."""
    caught = traps.hold(1, "save", 8)
    with launch(SHARDED) as launcher:
        os.kill(caught(), signal.SIGKILL)
        assert "rank 1 died" in failure(launcher, run)
    finish(4)


@pytest.mark.external
def test_one_failing_writer_ends_the_job_and_is_named(launch, traps, run, finish):
    """Seen in other trainers: one rank fails to save, and the others wait for ever."""
    traps.fill_disk(1, 8)
    with launch(SHARDED) as launcher:
        reason = failure(launcher, run)
    assert "step-8 on rank 1" in reason
    assert "No space left" in reason
    finish(4)


@pytest.mark.external
def test_a_stuck_rank_is_named(launch, traps, run, finish):
    caught = traps.hold(0, "step", 10)
    with launch("parallel.timeout=15") as launcher:
        os.kill(caught(), signal.SIGSTOP)
        assert "rank 0 made no progress for 15 s" in failure(launcher, run)
    assert run.read_metrics()[-1]["step"] == 9
    finish(run.checkpoint_steps()[-1])


def test_ranks_do_not_outlive_a_killed_launcher(launch, run):
    with launch() as launcher:
        children = psutil.Process(launcher.pid).children
        wait_until(lambda: len(children()) == 2, "the ranks to start")
        launcher.kill()
        launcher.communicate()  # The ranks hold its pipes.
    assert run.read_metrics() == []


@pytest.mark.external
def test_under_torchrun(reference, run):
    torchrun = "torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    train = ["-m", "treadle", "train", reference.recipe, "--out", run.path, "--json"]
    done = subprocess.run([sys.executable, "-m", *torchrun.split(), *train], capture_output=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["hardware"]["layout"]["replicate"] == 2
    reference.assert_matched_by(run.path)
