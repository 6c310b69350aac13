import gc
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
from hypothesis import settings

from support import forks
from treadle.cli.main import main

pytest_plugins = ["support.slurm"]

LONG_FILES = ("test_install", "test_layouts", "test_combinations", "test_kills", "test_processes")

# Test processes run side by side, one to a core. Full-size checks take the whole machine.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if os.uname().sysname == "Linux" else "lo0")

# Under nohup, or in a shell's background, the runs that tests signal would inherit deafness.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)

# Otherwise gloo's thread preempts the one whose lock it wants, and spins for its whole turn.
if sys.platform == "linux" and "PYTEST_XDIST_WORKER" in os.environ:
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

gc.set_threshold(20_000)  # At the usual 700, collecting is a fifth of every large import.

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    os.environ["TREADLE_CACHE"] = str(cache)
    if "PYTEST_XDIST_WORKER" in os.environ:  # What one has built, the other need not.
        kernels = tmp_path_factory.getbasetemp().parent / "kernels"
        kernels.mkdir(exist_ok=True)
        (cache / "kernels").symlink_to(kernels)


@pytest.fixture(scope="session", autouse=True)
def _forked_campaign_workers():
    """A driver in another process still starts its workers afresh, from the frozen code."""
    forking = SimpleNamespace(**vars(subprocess) | {"Popen": forks.popen})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("treadle.campaign.trials.local_workers.subprocess", forking)
        yield


def pytest_configure(config):
    config.addinivalue_line("markers", "cards: the compute capabilities at which it is rehearsed")
    # The other tests expect a CPU's kernels and its bits.
    if "gpu" not in config.option.markexpr and "STAND_IN_CAPABILITY" not in os.environ:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    forks.remember_environment()


def pytest_collection_modifyitems(items):
    """Long files first, so that no process ends on one while the other stands idle."""
    items.sort(key=lambda item: item.path.stem not in LONG_FILES)


def pytest_collection_finish():
    gc.freeze()  # No later collection need walk through torch's objects, or pytest's.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs CUDA, and `make test-gpu`")


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Run a command in this process: `cli("plan", path, "--json").json`."""

    def run(*arguments):
        capsys.readouterr()
        code = main([str(argument) for argument in arguments])
        return Outcome(code, *capsys.readouterr())

    return run
