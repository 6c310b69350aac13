"""Racing the contenders of throughput.py: each is a process, or one for each device.

They take turns, so that whatever else the machine does falls on all alike. On a CPU a turn is one
step. On a GPU it is several, since the host runs ahead, and between turns memory is handed back.
"""

import json
import math
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

GPU_STEPS_TO_WARM, GPU_STEPS_IN_TURN = 3, 10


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

    def order(self, order):
        for rank in self.ranks:
            print(order, file=rank.stdin, flush=True)

    def ask(self, order):
        self.order(order)
        return self.answer()

    def timed(self, steps):
        started = time.perf_counter()
        peak = self.ask(steps)
        return (time.perf_counter() - started) / steps, peak

    def turn_on_cpu(self):
        time.sleep(0.05)  # Whoever ran last, its threads spin for a moment before they sleep.
        return self.timed(1)

    def turn_on_gpu(self):
        self.ask(GPU_STEPS_TO_WARM)
        measured = self.timed(GPU_STEPS_IN_TURN)
        self.ask("rest")
        return measured

    def finish(self):
        peak = self.answer()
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


def start(jobs, nproc, room):
    """The contenders, each past its first step. As many compile at once as have room."""

    def starts_alone(job):  # On a CPU treadle times its kernels as it starts.
        return job["trainer"] == "treadle" and not room.is_gpu

    running = []
    for job in jobs:
        running.append(Contender(job, nproc))
        if starts_alone(job):
            running[-1].answer()
    for job, contender in zip(jobs, running, strict=True):
        if not starts_alone(job):
            contender.answer()
    for wave in room.waves(jobs):
        for index in wave:
            running[index].order(1)
        for index in wave:
            running[index].answer()
            running[index].ask("rest")
    return running


def race(jobs, steps, nproc, before_round, room):
    """Every job's lap as installed, and then on a CPU each peer's with treadle's allocator."""
    peers = [index for index, job in enumerate(jobs) if job["trainer"] != "treadle"]
    tuned = [] if room.is_gpu else peers
    rounds, take_turn = steps, Contender.turn_on_cpu
    if room.is_gpu:
        rounds, take_turn = math.ceil(steps / GPU_STEPS_IN_TURN), Contender.turn_on_gpu
        steps = rounds * (GPU_STEPS_TO_WARM + GPU_STEPS_IN_TURN)
    planned = [job | {"steps": 1 + steps} for job in jobs]  # One step warms up.
    for index in tuned:
        planned[index]["steps"] += 1 + steps
    if tuned:
        planned[0]["steps"] += steps  # The first contender sets the pace again.
    running = start(planned, nproc, room)

    def take_turns(indices):
        turns = {index: [] for index in indices}
        for _ in range(rounds):
            before_round()
            for index, own in turns.items():
                own.append(take_turn(running[index]))
        return turns

    measured = {False: take_turns(range(len(jobs)))}
    for index in tuned:
        running[index].ask("tune")
        running[index].ask(1)
    if tuned:
        measured[True] = take_turns([0, *tuned])
    for contender in running:
        contender.order(1)
    final_peaks = [contender.finish() for contender in running]

    laps = []
    for is_tuned, turns in measured.items():
        pace = statistics.median(seconds for seconds, _ in turns[0])
        for index, own in turns.items():
            # Ours includes the last checkpoint.
            peak = own[-1][1] if index in peers else final_peaks[index]
            seconds = [seconds for seconds, _ in own]
            laps.append(Lap(jobs[index], is_tuned and index in tuned, seconds, peak, pace))
    return laps
