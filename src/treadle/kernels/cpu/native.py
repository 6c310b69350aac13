"""Building this folder's C++ for the processor at hand. A file takes a second or two, once."""

import ctypes
import hashlib
import os
import platform
import stat
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from treadle.cache import cache_root
from treadle.errors import TreadleError
from treadle.files import atomic_file

_FOLDER = Path(__file__).parent
_FLAGS = "-std=c++17 -O3 -march=native -ffp-contract=fast -fno-strict-aliasing -fopenmp -fPIC"
if platform.machine() == "x86_64":
    _FLAGS += " -mprefer-vector-width=512"
_TYPES = {torch.float32: "float", torch.bfloat16: "Bf16"}
_CHECKSUM_BYTES = 32


class BuildError(TreadleError):
    """This machine has no compiler that takes the kernels."""


@cache
def library(source: str, dtype: torch.dtype, *definitions: str) -> ctypes.CDLL:
    return _build(source, [f"-D{each}" for each in (f"STORED={_TYPES[dtype]}", *definitions)])


@cache
def torch_extension(source: str) -> ctypes.CDLL:
    """A library that calls PyTorch's core."""
    home = Path(torch.__file__).parent
    flags = [f"-I{home / 'include'}", f"-DFOR_TORCH={torch.__version__}", "-std=c++20"]
    flags.append(f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}")
    return _build(source, flags, [f"-L{home / 'lib'}", "-lc10"])


def _build(source: str, flags: Sequence[str], linked: Sequence[str] = ()) -> ctypes.CDLL:
    command = [os.environ.get("CXX", "g++"), *_FLAGS.split(), *flags]
    # The macros name the compiler and the instruction set, which differ among a cluster's nodes.
    macros = sorted(_run([*command, "-dM", "-E", "-x", "c++", os.devnull]).splitlines())
    texts = [path.read_bytes() for path in (_FOLDER / source, *sorted(_FOLDER.glob("*.h")))]
    key = hashlib.sha256(b"".join([_FLAGS.encode(), *macros, *texts])).hexdigest()
    # Never a recipe's `cache_dir`: a recipe from elsewhere must not choose code to run.
    kept = cache_root() / "kernels" / f"{key[:32]}-{os.getuid()}.so"
    code = _read_kept(kept)
    if code is None:
        with tempfile.TemporaryDirectory() as scratch:
            built = Path(scratch) / kept.name
            _run([*command, "-shared", str(_FOLDER / source), *linked, "-o", str(built)])
            code = built.read_bytes()
        with suppress(OSError):
            kept.parent.mkdir(parents=True, exist_ok=True)
            with atomic_file(kept) as partial:
                partial.touch(mode=0o600)
                partial.write_bytes(code + _checksum(kept, code))
    try:
        return _load(code, None)
    except OSError:  # Some systems run no code from their temporary folder.
        try:
            return _load(code, kept.parent)
        except OSError as error:
            raise _failure(str(error)) from error


def _read_kept(path: Path) -> bytes | None:
    """The library, if it is whole and nobody else could have written it."""
    with suppress(OSError), path.open("rb") as file:
        status = os.fstat(file.fileno())
        if status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            stored = file.read()
            code, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
            return code if checksum == _checksum(path, code) else None
    return None


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def _load(code: bytes, folder: Path | None) -> ctypes.CDLL:
    """From a private copy, since a mapped file that is cut or replaced ends the process."""
    with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as scratch:
        copy = Path(scratch, "treadle-kernels.so")
        copy.write_bytes(code)
        return ctypes.CDLL(str(copy))


def _run(command: list[str]) -> bytes:
    try:
        return subprocess.run(command, check=True, capture_output=True).stdout
    except OSError as error:
        raise _failure(str(error)) from error
    except subprocess.CalledProcessError as error:
        lines = error.stderr.decode(errors="replace").splitlines() or [str(error)]
        raise _failure(next((line for line in lines if "error" in line), lines[-1])) from error


def _failure(cause: str) -> BuildError:
    return BuildError(f"Cannot build the CPU kernels: {cause}. train.kernels=plain needs none.")
