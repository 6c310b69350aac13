"""A program that calls treadle, and the run, leave each other's PyTorch alone."""

import platform
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch

import treadle
from support.runs import assert_identical
from support.tiny import tiny_recipe


@contextmanager
def changed(get, put, value):
    earlier = get()
    put(value)
    try:
        yield
        assert get() == value
    finally:
        put(earlier)


HOSTS = {
    "bf16": lambda: changed(torch.get_default_dtype, torch.set_default_dtype, torch.bfloat16),
    "fp64": lambda: changed(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    "coarse products": lambda: changed(
        torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"
    ),
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
    "meta device": lambda: torch.device("meta"),
}


def use_treadle(folder, out):
    treadle.train(tiny_recipe(folder, ["train.steps=4"]), out)
    treadle.export(out, out / "exported", type="f32")
    return (
        treadle.evaluate(out, f"loss={folder / 'corpus.jsonl'}", limit=4, precision="fp32"),
        (out / "exported" / "model.safetensors").read_bytes(),
        treadle.load(out, precision="fp32").complete("the cat", max_tokens=8),
    )


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    return folder, use_treadle(folder, folder / "run")


@pytest.mark.parametrize("host", HOSTS)
def test_the_callers_settings_change_no_result(plain, tmp_path, host):
    folder, expected = plain
    random_state = torch.get_rng_state()
    with HOSTS[host]():
        assert use_treadle(folder, tmp_path / "run") == expected
    assert_identical(tmp_path / "run", folder / "run")
    assert torch.equal(torch.get_rng_state(), random_state)


def test_the_callers_choice_of_tf32_is_kept(plain, tmp_path):
    matmul = torch.backends.cuda.matmul
    with HOSTS["coarse products"]():
        matmul.allow_tf32 = True
        treadle.train(tiny_recipe(plain[0], ["train.steps=1"]), tmp_path / "run")
        assert matmul.allow_tf32
        torch.set_float32_matmul_precision("medium")


AFTER_A_RUN = """
import sys, psutil, torch, treadle

treadle.train(sys.argv[1], sys.argv[2])
tensors = [torch.ones(256 << 20, dtype=torch.uint8), bytearray(b"x") * (256 << 20)]
before = psutil.Process().memory_info().rss
del tensors
print((before - psutil.Process().memory_info().rss) >> 20)
"""


@pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or not shutil.which("g++"), reason="needs glibc and GCC"
)
def test_after_a_run_freed_memory_goes_back_to_the_system(tmp_path):
    (tmp_path / "recipe.yaml").write_text(tiny_recipe(tmp_path, ["train.steps=2"]).to_yaml())
    command = [sys.executable, "-c", AFTER_A_RUN, tmp_path / "recipe.yaml", tmp_path / "run"]
    assert int(subprocess.check_output(command)) >= 500
