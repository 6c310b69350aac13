"""Where a separate evaluation goes beside a run on GPUs. No GPU is used."""

from types import SimpleNamespace

import pytest

from support.tiny import tiny_recipe
from treadle.run_folder import RunFolder
from treadle.training.hooks import benchmarks as benchmark_hook


@pytest.fixture
def start(tmp_path):
    def start_evaluation(device, ranks, spawn=None):
        run = SimpleNamespace(
            recipe=tiny_recipe(tmp_path, ["eval.separate=true"]),
            folder=RunFolder(tmp_path),
            rank=0,
            world_size=ranks,
            device=device,
        )
        cadence = SimpleNamespace(scores=lambda step: True)
        benchmark_hook.BenchmarkHook(run, cadence, spawn, []).on_checkpoint(4, tmp_path)

    return start_evaluation


@pytest.mark.parametrize(
    ("visible", "device", "ranks", "expected"),
    [
        (None, "cuda:0", 1, "cpu"),
        ("4,5", "cuda:0", 2, "cpu"),
        ("4,5,6", "cuda:0", 2, "cuda:2"),
        ("4,5,6", "cuda:1", 1, "cuda:2"),
    ],
)
def test_a_local_evaluation_keeps_off_the_runs_gpus(
    start, monkeypatch, visible, device, ranks, expected
):
    commands = []
    monkeypatch.setattr(benchmark_hook, "_LocalProcess", commands.append)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    start(device, ranks)
    assert [command[-1] for command in commands] == [f"--device={expected}"]


def test_an_evaluations_job_insists_on_its_gpu(start):
    commands = []
    start("cuda:0", 8, lambda arguments, _: commands.append(arguments))
    assert [command[-1] for command in commands] == ["--device=cuda"]
