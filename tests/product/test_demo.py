"""The demo, the installed package and the benchmarks: small here, and full size by hand."""

import json
import os
import subprocess
import sys

import pytest

import treadle
from support.paths import ROOT

SMALL = [
    "train.steps=10",
    "schedule.warmup_steps=1",
    "model.width=32",
    "model.layers=1",
    "train.batch_size=2",
]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def test_the_public_names_resolve():
    assert {"Recipe", "train", "evaluate", "export", "load", "Hook"} < set(treadle.__all__)
    assert all(getattr(treadle, name).__name__ == name for name in treadle.__all__)


@pytest.mark.external
def test_the_demo_runs_from_a_wheel(tmp_path):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", wheel)
    for name in ("py.typed", "kernels/cpu/attention.cpp", "kernels/cpu/products.h"):
        assert (tmp_path / "site/treadle" / name).exists()
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    assert "site" in run(sys.executable, "-c", "import treadle; print(treadle.__file__)", **outside)
    assert "sources" in run(tmp_path / "site/bin/treadle", "init", **outside)
    shown = run(tmp_path / "site/bin/treadle", "demo", *SMALL, **outside)
    assert "def read_lines" in shown
    assert "gzip -9" in shown
    assert (tmp_path / "runs/demo/report.html").exists()


@pytest.mark.acceptance
def test_the_demo_beats_gzip_when_installed_from_git(tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "env")
    programs = tmp_path / "env/bin"
    run(programs / "pip", "install", "-c", ROOT / "constraints.txt", f"git+{ROOT.as_uri()}")
    result = json.loads(run(programs / "treadle", "demo", "--json", cwd=tmp_path))
    print(
        {key: result[key] for key in ("train_seconds", "val_bits_per_byte", "gzip_bits_per_byte")}
    )
    assert result["val_bits_per_byte"] < result["gzip_bits_per_byte"]


@pytest.mark.external
@pytest.mark.parametrize("shape", ["tiny", "lora-tiny"])
def test_the_throughput_benchmark_runs(shape):
    options = ["--shape", shape, "--steps", "2", "--no-compile"]
    options += ["--only", "transformers", "--batch-size", "1"]
    table = run(sys.executable, ROOT / "benchmarks/throughput.py", *options)
    assert "| treadle |" in table
    assert "| transformers, eager |" in table


@pytest.mark.acceptance
def test_few_level_training_keeps_its_quality(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from low_bit import mean_loss, measure

    results, gzip = measure(tmp_path)
    assert all(result.val_bits_per_byte < gzip for result in results["float"])
    assert mean_loss(results["ternary"]) < mean_loss(results["float, rounded to ternary"])
    assert mean_loss(results["17 levels"]) < 1.02 * mean_loss(results["float"])
