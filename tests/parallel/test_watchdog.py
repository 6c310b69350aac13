import os
import threading
import time

import pytest
import torch

from support.slurm import wait_until
from treadle.parallel.watchdog import Watchdog
from treadle.parallel.world import World


def test_the_watchdogs_thread_ends_before_its_run_does(tmp_path, monkeypatch):
    """A thread that frees process groups while Python exits aborts a finished run's process."""
    watch, watchers = Watchdog._watch, []

    def linger(watchdog):
        watchers.append(threading.current_thread())
        watch(watchdog)
        time.sleep(0.2)

    monkeypatch.setattr(Watchdog, "_watch", linger)
    monkeypatch.setattr(World, "gather", lambda _, value: [value])
    with Watchdog(World(torch.device("cpu"), size=2), tmp_path, 60, print):
        pass
    assert [watcher.is_alive() for watcher in watchers] == [False]


def test_a_worker_that_lags_and_advances_is_not_taken_for_stuck(tmp_path, monkeypatch):
    monkeypatch.setattr(World, "gather", lambda _, value: [value])
    monkeypatch.setattr(os, "_exit", lambda _: pytest.fail("the job was ended"))
    ahead, behind = (World(torch.device("cpu"), rank, size=2) for rank in range(2))
    ahead.across = behind.across = "the workers' group"
    waiting = Watchdog(ahead, tmp_path, 600, pytest.fail)
    with Watchdog(behind, tmp_path, 600, pytest.fail):
        waiting._leave_note()
        wait_until((tmp_path / ".stalled/1.json").exists, "an answer")
    waiting._judge(waiting._read_notes(max_age=600))
