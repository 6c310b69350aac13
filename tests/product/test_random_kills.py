"""SIGKILL at random moments loses no finished work and changes no result.

A kill comes after a random amount of progress and then a random pause. What it left on disk tells
which phase it struck, and kills go on until each phase has had its number.
"""

import json
import os
import random
import signal
import sys
import time
from collections import Counter
from contextlib import suppress
from subprocess import TimeoutExpired

import psutil
import pytest

from support import forks
from support.campaigns import tiny_campaign
from support.searches import write_search
from support.tiny import tiny_recipe, write_corpus
from treadle.campaign.audit import audit_campaign
from treadle.campaign.trials.folder import CampaignFolder
from treadle.files import file_sha256
from treadle.run_folder import RunFolder

MOST_ROUNDS = 60
# The other commands start processes, which would not follow.
WITH_SMALL_SHARDS = """
import sys
from treadle.cli.main import main
from treadle.data.preparing import input_groups

assert input_groups.SMALLEST_SHARD > 1 << 14
input_groups.SMALLEST_SHARD = 1 << 14
sys.exit(main())
"""


def fork_command(arguments, log, cache):
    program = ["-c", WITH_SMALL_SHARDS] if arguments[0] == "prepare" else ["-m", "treadle"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "TREADLE_CACHE": str(cache)}
    with log.open("ab") as file:
        command = [sys.executable, "-P", *program, *map(str, arguments)]
        return forks.popen(command, env=environment, stdout=file, stderr=file)


def stamp(path):
    """Changes when the file is written again, even with the same content."""
    facts = path.stat()
    return facts.st_ino, facts.st_mtime_ns, facts.st_size


def hashes(folder, *patterns):
    files = (path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    return {str(path.relative_to(folder)): file_sha256(path) for path in files}


def lines_in(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


def saved_steps(run):
    """The speed of each step that a checkpoint covers. A step that is taken again has another."""
    newest = max(run.checkpoint_steps(), default=0)
    lines = (line for line in run.read_metrics() if line["step"] <= newest)
    return {(run.path.name, line["step"]): line["tokens_per_second"] for line in lines}


def untimed(record):
    return {k: v for k, v in record.items() if k not in ("tokens_per_second", "train_seconds")}


def run_results(run):
    final = f"checkpoints/step-{run.read_result().steps}/*.safetensors"
    return hashes(run.path, "model/*", "evals/*", "samples.json") | {
        "last checkpoint": hashes(run.path, final),
        "metrics": list(map(untimed, run.read_metrics())),
        "result": untimed(json.loads(run.result.read_bytes())),
        "files": sorted(path.name for path in run.path.glob("[!.]*")),
    }


class Training:
    stride, pause = 10, 0.06
    overrides = {"train.steps": 120, "checkpoint": {"every": 8, "keep": 1}, "eval.every": 20}
    flags = ()

    def __init__(self, folder):
        recipe = folder / "recipe.yaml"
        recipe.write_text(tiny_recipe(folder, self.overrides).to_yaml())
        self.command = ["train", recipe, *self.flags]

    def progress(self, out):
        return lines_in(RunFolder(out).metrics)

    def victims(self, main, helpers, rng):
        return [main]

    def phase(self, out, since):
        run = RunFolder(out)
        if not self.progress(out) or run.metrics.stat().st_mtime < since:
            return "starting"
        if any(run.checkpoints.glob(".step-*")) or any(out.glob(".model.*")):
            return "saving"
        last, saved = run.read_metrics()[-1]["step"], max(run.checkpoint_steps(), default=0)
        return (
            "finishing"
            if saved == self.overrides["train.steps"]
            else ("training" if last > saved else "starting")
        )

    def finished_work(self, out):
        return saved_steps(RunFolder(out))

    def results(self, out):
        return run_results(RunFolder(out))


class Finishing(Training):
    """Few steps, and much to do around them."""

    stride, pause = 12, 0.8
    overrides = {
        "train.steps": 24,
        "checkpoint": {"every": 4, "keep": 1},
        "optimizer.name": "muon",
        "gossip.workers": 2,
        "logging": {"every": 1, "report": True, "samples": 1},
        "eval.tasks_every": 12,
    }

    def __init__(self, folder):
        held_out = write_corpus(folder / "held out.jsonl", documents=10, seed=1)
        self.overrides = self.overrides | {"eval.tasks": [f"loss={held_out}"]}
        super().__init__(folder)


class Ranks(Training):
    stride, pause = 20, 0.1
    overrides = Training.overrides | {"parallel.shard": 2}
    flags = ("--nproc", 2)

    def victims(self, main, helpers, rng):
        return [rng.choice([main, *helpers])]


class Preparing:
    stride, pause = 8, 0.02

    def __init__(self, folder):
        files = [write_corpus(folder / f"{seed}.jsonl", 3000, seed) for seed in range(4)]
        self.command = ["prepare", *files, "--tokenizer", "bytes"]

    def progress(self, out):
        return len(list(out.glob("shard-*.bin")))

    def victims(self, main, helpers, rng):
        return [main]

    def phase(self, out, since):
        if (out / "manifest.json").exists():
            return "finishing"
        has_written = any(path.stat().st_mtime > since for path in out.glob("*shard-*"))
        return "preparing" if has_written else "starting"

    def finished_work(self, out):
        """Shards are written in turn, so all but the newest of them are finished."""
        shards = sorted(out.glob("shard-*.bin"))
        shards = shards if (out / "manifest.json").exists() else shards[:-1]
        return {path.name: stamp(path) for path in shards}

    def results(self, out):
        return hashes(out, "[!.]*", "tokenizer/*")


class Campaign:
    stride, pause = 25, 0.2
    keys = {"horizons": {"steps": [20, 40]}}

    def __init__(self, folder):
        file = tiny_campaign(folder, {"checkpoint.every": 6}, retries=100, **self.keys)
        self.command = ["campaign", "run", file]

    def progress(self, out):
        return sum(map(lines_in, out.glob("runs/*/metrics.jsonl")))

    def victims(self, main, helpers, rng):
        """The driver, one worker, or everything at once as in a power cut."""
        return rng.choice([[main], [rng.choice(helpers or [main])], [main, *helpers]])

    def phase(self, out, since):
        folder = CampaignFolder(out)
        if not self.progress(out):
            return "starting"
        return "campaign" if set(folder.requested()) - set(folder.receipted()) else "deciding"

    def finished_work(self, out):
        folder, work = CampaignFolder(out), {}
        for name in folder.requested():
            run = folder.run(name)
            if folder.receipt(name).exists():
                work[name] = stamp(folder.receipt(name)), stamp(run.model / "model.safetensors")
                work |= {(name, m["step"]): m["tokens_per_second"] for m in run.read_metrics()}
            else:
                work |= saved_steps(run)
        return work

    def results(self, out):
        folder = CampaignFolder(out)
        assert audit_campaign(folder).problems == []
        runs = {
            name: (receipt.tokens_trained, hashes(out, f"runs/{name}/model/*"), receipt.val_loss)
            for name, receipt in folder.read_receipts().items()
        }
        return runs | hashes(out, "rankings.json", "tokens.csv", "mixtures.csv", "scores.csv")


class Race(Campaign):
    keys = {
        "grid": {"optimizer.lr": [1e-3, 3e-3, 1e-2, 3e-2]},
        "seeds": [1, 2],
        "horizons": {"steps": [20, 40, 80]},
        "policy": "race",
        "race": {"keep_at_least": 2},
        "jobs": 2,
    }


class Search(Campaign):
    def __init__(self, folder):
        file = write_search(folder, {"logging.every": 1, "checkpoint.every": 6}, retries=100)
        self.command = ["mix", "search", file]


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Round:
    """One folder's work, from nothing to its end."""

    def __init__(self, work, out):
        self.work, self.out, self.log = work, out, out.with_suffix(".log")
        self.process, self.helpers, self.kept = None, set(), {}

    def run(self, rng, landed, wanted):
        """Kill while `landed` falls short of `wanted`. Returns the results."""
        try:
            while wanted - landed and self._reach_a_moment(rng):
                if self._kill(rng):
                    landed[self.work.phase(self.out, self.started)] += 1
                self._check_finished_work()
            self._start()
            self.process.wait()
            assert self.process.poll() == 0, self.log.read_text()
            self._check_finished_work()
            return self.work.results(self.out)
        finally:
            self._find_helpers()
            self.process.kill()
            for helper in filter(is_alive, self.helpers):
                helper.kill()

    def _start(self):
        if self.process is None or self.process.poll() is not None:
            command = [*self.work.command, "--out", self.out]
            self.started = time.time()
            self.process = fork_command(command, self.log, self.out.with_suffix(".cache"))

    def _reach_a_moment(self, rng):
        """False if the work has ended first."""
        goal = self.work.progress(self.out) + rng.randint(0, self.work.stride)
        self._start()
        while self.process.poll() is None and self.work.progress(self.out) < goal:
            time.sleep(0.004)
        with suppress(TimeoutExpired):
            self.process.wait(rng.uniform(0, self.work.pause))
        assert self.process.poll() in (None, 0), self.log.read_text()
        return self.process.poll() is None

    def _find_helpers(self):
        with suppress(psutil.NoSuchProcess):
            if self.process.poll() is None:
                self.helpers |= set(psutil.Process(self.process.pid).children())
        return sorted(filter(is_alive, self.helpers), key=lambda helper: helper.pid)

    def _kill(self, rng):
        """Whether it struck a living process."""
        victims = self.work.victims(self.process, self._find_helpers(), rng)
        for victim in victims:
            with suppress(psutil.NoSuchProcess):
                victim.kill()
        has_ranks = isinstance(self.work, Ranks)
        if self.process in victims or has_ranks:  # A launcher ends with any of its ranks.
            self.process.wait()
        doomed = self.helpers if has_ranks else self.helpers.intersection(victims)
        while any(map(is_alive, doomed)):
            time.sleep(0.004)
        assert self.process.poll() in (None, 0, -signal.SIGKILL, int(has_ranks))
        return self.process.poll() != 0

    def _check_finished_work(self):
        now = self.work.finished_work(self.out)
        lost = [key for key, value in self.kept.items() if now.get(key) != value]
        assert lost == [], self.log.read_text()
        self.kept = now


def kill_until(kind, wanted, folder):
    work, rng, landed = kind(folder), random.Random(0), Counter()
    calm = Round(work, folder / "calm")
    expected = calm.run(rng, landed, wanted=Counter())
    assert len(calm.kept) > 10
    for number in range(MOST_ROUNDS):
        assert Round(work, folder / f"round-{number}").run(rng, landed, wanted) == expected
        if not wanted - landed:
            break
    print(f"{kind.__name__}: {landed.total()} kills in {number + 1} round(s), {dict(landed)}")
    assert not wanted - landed


@pytest.mark.parametrize(
    ("kind", "wanted"),
    [
        (Training, {"training": 2, "saving": 2}),
        (Preparing, {"preparing": 3}),
        (Campaign, {"campaign": 3}),
    ],
)
def test_ten_kills(tmp_path, kind, wanted):
    kill_until(kind, Counter(wanted), tmp_path)


@pytest.mark.acceptance
@pytest.mark.parametrize(
    ("kind", "wanted"),
    [
        (Training, {"training": 20, "saving": 20}),
        (Finishing, {"finishing": 10}),
        (Ranks, {"training": 2, "saving": 2}),
        (Preparing, {"preparing": 25}),
        (Race, {"campaign": 20}),
        (Search, {"campaign": 7}),
    ],
)
def test_over_a_hundred_kills(tmp_path, kind, wanted):
    kill_until(kind, Counter(wanted), tmp_path)
