"""Where a CPU's tensors get their memory, on systems with glibc."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

from treadle.host_memory import host_memory_bytes
from treadle.kernels.cpu.native import BuildError, torch_extension

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
# glibc cannot be asked for its settings. Left alone, it moves to these as large blocks are freed.
_GLIBC_SETTINGS = {_M_MMAP_MAX: 65536, _M_MMAP_THRESHOLD: 32 << 20, _M_TRIM_THRESHOLD: 64 << 20}
_arena: ctypes.CDLL | None = None


def keep_freed_memory(*, in_arena: bool = True) -> None:
    """glibc hands large blocks back to the system, and every step would fault them in anew.

    The arena, which needs a compiler, also packs them more tightly.
    """
    global _arena
    if libc := _glibc():
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        if in_arena:
            with suppress(BuildError):
                _arena = torch_extension("arena.cpp")
                _arena.open_arena(ctypes.c_size_t(host_memory_bytes()))


@contextmanager
def keeping_freed_memory(*, in_arena: bool) -> Iterator[None]:
    """For the length of a run, after which the calling program allocates as it did before."""
    keep_freed_memory(in_arena=in_arena)
    try:
        yield
    finally:
        if libc := _glibc():
            for option, value in _GLIBC_SETTINGS.items():
                libc.mallopt(option, value)
        if _arena:
            _arena.close_arena()
        return_freed_memory()


def return_freed_memory() -> None:
    if libc := _glibc():
        libc.malloc_trim(0)
    if _arena:
        _arena.trim()


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
