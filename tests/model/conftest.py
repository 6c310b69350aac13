import platform
import shutil

import pytest
import torch

from support.needs import lacking
from treadle.kernels.cpu import native


@pytest.fixture(scope="module")
def gcc():
    if platform.system() != "Linux" or not shutil.which("g++"):
        lacking("needs GCC")


@pytest.fixture
def rebuilt():
    native.library.cache_clear()
    yield
    native.library.cache_clear()


@pytest.fixture
def build_for(gcc, rebuilt, monkeypatch):
    """Has the kernels built for another of x86's instruction sets."""

    def choose(instructions):
        if platform.machine() != "x86_64":
            pytest.skip("names x86's instruction sets")
        if instructions == "haswell" and "AVX" not in torch.backends.cpu.get_cpu_capability():
            pytest.skip("needs AVX2")
        monkeypatch.setattr(native, "_FLAGS", native._FLAGS.replace("native", instructions))

    return choose
