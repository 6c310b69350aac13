import threading
import time

import torch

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
