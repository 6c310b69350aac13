"""Building the CPU kernels, also for processors that this machine cannot stand in for."""

import os
import platform
import subprocess

import pytest
import torch

from treadle.kernels.cpu import native
from treadle.kernels.selection import Kernels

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
    monkeypatch.setattr("treadle.kernels.selection._told_of_failure", False)
    for kernels in (Kernels(own_products=True), Kernels(fused=True)):
        assert not kernels.are_available(torch.float32, 64)
    (line,) = capsys.readouterr().err.splitlines()
    assert "undeclared" in line
    assert "slower" in line


def cut_short(path):
    path.write_bytes(path.read_bytes()[:5000])


def give_away(path):
    if os.geteuid() != 0:
        pytest.skip("needs root")
    os.chown(path, 12345, -1)


@pytest.mark.parametrize(
    ("change", "is_rebuilt"),
    [
        (lambda path: None, False),
        (cut_short, True),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"answer", b"answeR")), True),
        (lambda path: path.chmod(0o664), True),
        (give_away, True),
    ],
    ids=["untouched", "truncated", "damaged", "writable by others", "another user's"],
)
def test_a_cached_library_is_loaded_only_if_whole_and_our_own(
    gcc, rebuilt, monkeypatch, tmp_path, change, is_rebuilt
):
    (tmp_path / "answer.cpp").write_text('extern "C" int answer() { return 42; }')
    monkeypatch.setattr(native, "_FOLDER", tmp_path)
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path))
    first = native.library("answer.cpp", torch.float32)
    (kept,) = tmp_path.glob("kernels/*.so")
    change(kept)
    inode = kept.stat().st_ino
    native.library.cache_clear()
    second = native.library("answer.cpp", torch.float32)
    assert (kept.stat().st_ino != inode) == is_rebuilt
    assert first.answer() == second.answer() == 42
