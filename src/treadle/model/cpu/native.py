"""Building this folder's C++ for the processor at hand. A file takes a second or two, once."""

import ctypes
import hashlib
import os
import platform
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
    kept = cache_root() / "kernels" / f"{key[:32]}.so"
    with suppress(OSError):
        return ctypes.CDLL(str(kept))
    with tempfile.TemporaryDirectory() as scratch:
        built = Path(scratch) / kept.name
        _run([*command, "-shared", str(_FOLDER / source), *linked, "-o", str(built)])
        with suppress(OSError):
            kept.parent.mkdir(parents=True, exist_ok=True)
            with atomic_file(kept) as partial:
                partial.write_bytes(built.read_bytes())
            return ctypes.CDLL(str(kept))
        try:
            return ctypes.CDLL(str(built))
        except OSError as error:
            raise _failure(str(error)) from error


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
