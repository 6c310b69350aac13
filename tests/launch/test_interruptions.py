"""What a run outlives in the place where it was started: its terminal, its log, its children."""

import multiprocessing
import os
import pty
import signal
import subprocess
import sys
import time

import pytest

from treadle import Hook, train
from treadle.recipe.schema import Recipe
from treadle.run_folder import RunFolder


def command(reference, out):
    return [sys.executable, "-m", "treadle", "train", str(reference.recipe), "--out", str(out)]


def test_a_closed_terminal_saves_and_stops(reference, traps, tmp_path):
    caught = traps.hold(0, "step", 5)
    window, terminal = pty.openpty()
    login = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    with subprocess.Popen(
        [sys.executable, "-c", login, *command(reference, tmp_path / "run")],
        stdin=terminal,
        env=os.environ | {"TERM": "xterm"},
    ) as process:
        os.close(terminal)
        caught()
        os.close(window)  # The kernel sends SIGHUP, and every later write fails.
    run = RunFolder(tmp_path / "run")
    assert (process.returncode, run.checkpoint_steps()[-1]) == (75, 5)
    assert run.read_result().reason == "SIGHUP"


def test_a_run_finishes_when_nobody_reads_its_output(reference, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(command(reference, tmp_path / "run"), stdout=writer, stderr=writer)
    os.close(writer)
    assert done.returncode == 0
    reference.assert_matched_by(tmp_path / "run")


class AtStepThree(Hook):
    def __init__(self, action):
        self.action = action

    def on_step(self, report):
        if report.step == 3:
            self.action()


def train_with(action, reference, tmp_path):
    return train(Recipe.load(reference.recipe), tmp_path / "run", hooks=[AtStepThree(action)])


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_log_on_a_full_disk_does_not_end_a_run(reference, tmp_path, monkeypatch):
    log = open("/dev/full", "w")  # noqa: PTH123, SIM115
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", log)
        patch.setattr(sys, "stderr", log)
        result = train_with(lambda: print("from a hook", flush=True), reference, tmp_path)
        assert sys.stdout is sys.stderr is log
    with pytest.raises(OSError, match="No space"):
        log.close()
    assert result.status == "finished"


def test_under_nohup_a_hang_up_changes_nothing(reference, tmp_path):
    earlier = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        result = train_with(lambda: signal.raise_signal(signal.SIGHUP), reference, tmp_path)
    finally:
        signal.signal(signal.SIGHUP, earlier)
    assert result.status == "finished"


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_be_terminated(reference, tmp_path):
    codes = []

    def fork_and_terminate():
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(20,))
        child.start()
        child.terminate()
        child.join()
        codes.append(child.exitcode)

    assert train_with(fork_and_terminate, reference, tmp_path).status == "finished"
    assert codes == [-signal.SIGTERM]
