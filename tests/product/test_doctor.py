import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import treadle
from support.tiny import tiny_recipe
from treadle.devices import gpus, listing
from treadle.devices.choice import is_out_of_memory
from treadle.doctor.fast_paths import FastPath
from treadle.doctor.machine import describe_machine
from treadle.doctor.trial import try_path
from treadle.kernels.selection import Kernels

FUSED = Kernels(blocked_attention=True, fused=True)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_right_path_agrees(precision):
    verdict = try_path(FastPath("fused", "cpu", precision, FUSED))
    assert verdict.status == "agrees", verdict
    assert verdict.gradient_error > 0, "it was compared with itself"


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_kernel_that_ignores_the_mask_is_caught(monkeypatch, precision):
    monkeypatch.setattr("treadle.kernels.cpu.blocked_attention.first_keys", lambda *_: None)
    assert try_path(FastPath("fused", "cpu", precision, FUSED)).status == "differs"


def test_backing_off_agrees_only_if_the_broken_pass_leaves_nothing(monkeypatch):
    path = FastPath("backing off", "cpu", "fp32", masked=(True,), backs_off=True)
    assert try_path(path).status == "agrees"
    monkeypatch.setattr("treadle.training.worker.Worker.drop_passes", lambda _: None)
    assert try_path(path).status == "differs"


def test_padded_lengths_agree(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    verdict = try_path(FastPath("padded lengths", "cpu", "fp32", compile=True, padded=True))
    assert (verdict.status, verdict.gradient_error > 0) == ("agrees", True), verdict


def test_cublas_too_can_run_out_of_memory():
    said = "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"
    assert is_out_of_memory(RuntimeError(said))


@pytest.mark.external
def test_the_command_names_a_wrong_path_and_one_that_crashes(tmp_path):
    package = shutil.copytree(Path(treadle.__file__).parent, tmp_path / "treadle")
    spoiled = {
        "kernels/cpu/rows.py": ("totals[:, 0], totals[:, 1]", "totals[:, 0], totals[:, 1] * 1.01"),
        "kernels/selection.py": ('return "mixed" if', "return __import__('os').abort() if True or"),
    }
    for name, (right, wrong) in spoiled.items():
        source = (package / name).read_text()
        assert right in source
        (package / name).write_text(source.replace(right, wrong))
    command = [sys.executable, "-m", "treadle", "doctor", "--json"]
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    found = json.loads(done.stdout)
    statuses = {each["path"]: each["status"] for each in found["paths"]}
    assert statuses.pop("cpu fp32 oneDNN") == "fails"
    assert statuses["cpu fp32 fused"] == "differs"
    assert {status for path, status in statuses.items() if "fused" not in path} <= {
        "agrees",
        "unavailable",
    }
    assert any("oneDNN fails: its process died: Abort" in line for line in found["problems"])
    assert found["versions"]["torch"] == torch.__version__


def test_a_cache_that_cannot_be_written_is_a_problem(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "file/cache"))
    assert ["TREADLE_CACHE" in line for line in describe_machine().problems] == [True]


@pytest.fixture
def unusable_gpu(tmp_path, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("PyTorch can use this machine's GPU")
    lister = tmp_path / "nvidia-smi"
    lister.write_text("#!/bin/sh\necho GPU-0\n")
    lister.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    listing.has_nvidia_gpu.cache_clear()
    yield
    listing.has_nvidia_gpu.cache_clear()


def test_a_gpu_that_torch_cannot_use_is_named(tmp_path, cli, unusable_gpu):
    (tmp_path / "recipe.yaml").write_text(tiny_recipe(tmp_path).to_yaml())
    outcome = cli("train", tmp_path / "recipe.yaml", "--out", tmp_path / "run")
    assert (outcome.code, outcome.err.count("a GPU that PyTorch cannot use")) == (0, 1)
    assert torch.__version__ in describe_machine().problems[0]


@pytest.mark.parametrize(
    "arguments", [["train.device=cuda"], ["train.device=cuda", "--nproc=2"], []]
)
def test_asking_for_gpus_without_any_is_refused_before_any_work(
    tmp_path, cli, monkeypatch, arguments
):
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "0" if arguments else "1")
    (tmp_path / "recipe.yaml").write_text(tiny_recipe(tmp_path).to_yaml())
    outcome = cli("train", tmp_path / "recipe.yaml", *arguments, "--out", tmp_path / "run")
    assert (outcome.code, "no 'cuda' device" in outcome.err) == (2, True)
    assert "Tokenized" not in outcome.err
    assert not (tmp_path / "run").exists()


def test_a_card_older_than_the_build_is_not_taken(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    answers = {"is_available": True, "init": None, "get_device_capability": (7, 0)}
    for name, answer in (answers | {"get_arch_list": ["sm_75", "sm_90a", "sm_120"]}).items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    assert not gpus.cuda_works()
    assert "capability 7.0" in gpus.why_no_cuda()
