"""Building the CPU kernels, also for processors that this machine cannot stand in for."""

import platform
import subprocess

import pytest
import torch

from treadle.model.cpu import native
from treadle.model.kernels import Kernels

# One for each set of the sources' conditions.
PROCESSORS = ["x86-64", "sandybridge", "haswell", "skylake-avx512", "cooperlake", "sapphirerapids"]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86's processors")
@pytest.mark.parametrize("processor", PROCESSORS)
def test_the_kernels_compile_for(gcc, processor, tmp_path):
    flags = native._FLAGS.replace("native", processor).replace("-O3", "-O0").split()
    sources = [native._FOLDER / f"{name}.cpp" for name in ("attention", "rows", "matmul")]
    for stored in ("float", "Bf16"):
        command = ["g++", *flags, f"-DSTORED={stored}", "-DHEAD_DIM=64", "-c", *sources]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stderr


def test_a_failed_build_is_told_once_with_its_first_error(
    gcc, rebuilt, monkeypatch, tmp_path, capsys
):
    for name in ("matmul.cpp", "rows.cpp"):
        (tmp_path / name).write_text("int x = undeclared;\n" + "int y = also_missing;\n" * 9)
    monkeypatch.setattr(native, "_FOLDER", tmp_path)
    monkeypatch.setattr("treadle.model.kernels._told_of_failure", False)
    for kernels in (Kernels(own_products=True), Kernels(fused=True)):
        assert not kernels.are_available(torch.float32, 64)
    (line,) = capsys.readouterr().err.splitlines()
    assert "undeclared" in line
    assert "slower" in line
