import json
import os
import signal
from dataclasses import dataclass

import pytest
from hypothesis import settings

from treadle.cli.main import main

pytest_plugins = ["support.slurm"]

# Test processes run side by side, one to a core. Full-size checks take the whole machine.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if os.uname().sysname == "Linux" else "lo0")

# Under nohup, or in a shell's background, the runs that tests signal would inherit deafness.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["TREADLE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


def pytest_configure(config):
    config.addinivalue_line("markers", "cards: the compute capabilities at which it is rehearsed")
    # The other tests expect a CPU's kernels and its bits.
    if "gpu" not in config.option.markexpr and "STAND_IN_CAPABILITY" not in os.environ:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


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
