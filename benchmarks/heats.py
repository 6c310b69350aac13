"""Racing the contenders of throughput.py: each is a process, or one for each device.

They take turns step by step, so that whatever else the machine does falls on all alike.
"""

import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Lap:
    job: dict
    has_tuned_allocator: bool
    seconds: list
    peak_bytes: int
    pace: float
    """The median seconds of the heat's first contender, over the same turns."""

    @property
    def median(self):
        return statistics.median(self.seconds)

    @property
    def lag(self):
        return self.median / self.pace


class Contender:
    def __init__(self, job, nproc):
        self.scratch = tempfile.TemporaryDirectory()
        self.log = Path(self.scratch.name) / "log"
        script = Path(__file__).with_name("contenders.py")
        command = [sys.executable, script, json.dumps(job), self.scratch.name]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with self.log.open("w") as log:
            self.ranks = [
                subprocess.Popen(command, stderr=log, env=os.environ | place, **pipes)
                for place in rank_environments(nproc)
            ]

    def answer(self):
        """The highest peak memory of any rank, once all have ended their turn."""
        answers = [rank.stdout.readline() for rank in self.ranks]
        if not all(answers):
            sys.exit(f"A contender failed:\n{self.log.read_text()[-3000:]}")
        return max(map(int, answers))

    def turn(self, order=""):
        time.sleep(0.05)  # Whoever ran last, its threads spin for a moment before they sleep.
        started = time.perf_counter()
        for rank in self.ranks:
            print(order, file=rank.stdin, flush=True)
        peak = self.answer()
        return time.perf_counter() - started, peak

    def finish(self):
        _, peak = self.turn()
        for rank in self.ranks:
            rank.communicate()
        self.scratch.cleanup()
        return peak


def rank_environments(nproc):
    if nproc == 1:
        return [{}]
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    shared["WORLD_SIZE"] = str(nproc)
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(nproc)]


def race(jobs, steps, nproc, before_round, *, tunes_allocator):
    """Every job's lap as installed, and then each peer's with treadle's allocator settings."""
    phases = (False, True) if tunes_allocator else (False,)
    all_steps = len(phases) * (1 + steps)
    running = []
    for job in jobs:
        running.append(Contender(job | {"steps": all_steps}, nproc))
        if job["trainer"] == "treadle":  # It times its kernels as it starts, so it starts alone.
            running[-1].answer()
    for job, contender in zip(jobs, running, strict=True):
        if job["trainer"] != "treadle":  # Peers compile at the same time, in their first step.
            contender.answer()
    measured = []
    for is_tuned in phases:
        for contender in running if is_tuned else ():
            contender.turn("tune")
        turns = [[] for _ in running]
        for _ in range(steps):
            before_round()
            for own, contender in zip(turns, running, strict=True):
                own.append(contender.turn())
        measured.append(turns)
    final_peaks = [contender.finish() for contender in running]

    laps = []
    for is_tuned, turns in zip(phases, measured, strict=True):
        pace = statistics.median(seconds for seconds, _ in turns[0])
        for job, own, final_peak in zip(jobs, turns, final_peaks, strict=True):
            is_ours = job["trainer"] == "treadle"
            peak = final_peak if is_ours else own[-1][1]  # Ours includes the last checkpoint.
            seconds = [seconds for seconds, _ in own]
            laps.append(Lap(job, is_tuned and not is_ours, seconds, peak, pace))
    return laps
