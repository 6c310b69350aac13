"""The one check of numbers here: Triton's interpreter runs a kernel's source on the CPU."""

import os
import subprocess
import sys

import pytest

from support.paths import ROOT


@pytest.mark.cards(75)
def test_the_triton_loss_is_right_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", ROOT / "tests/model/test_triton_loss.py"]
    environment = os.environ | {"TRITON_INTERPRET": "1"}  # Triton reads it as it is imported.
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "skipped" not in done.stdout
