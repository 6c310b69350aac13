"""One process at a time in a folder or at a name, also across hosts."""

import errno
import fcntl
import os
import re
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from treadle.errors import FolderBusyError, InputError

LOCK_NAME = ".lock"
HEARTBEAT_SECONDS = 2.0
SILENCE_SECONDS = 75.0  # Longer than NFS caches a file's attributes.
_POLL_SECONDS = 0.2
_HOLDER = re.compile(r"(\S* \d+)?\0*")  # A power cut can leave zeros in place of the content.


@contextmanager
def folder_lock(folder: Path, *, wait: bool = False) -> Iterator[None]:
    """Hold `folder`, creating it if need be. The lock ends with its process.

    The kernel's lock decides wherever the file system has one. Some cluster file systems keep
    such locks per host or not at all, so the holder also names itself in the file and keeps
    touching it, and others take over only from a holder that has fallen silent.
    """
    with _lock(folder / LOCK_NAME, folder, wait):
        yield


@contextmanager
def name_lock(target: Path, *, wait: bool = False) -> Iterator[None]:
    """Hold the name of a file or folder that is replaced whole. It leaves no lock file behind."""
    path = target.with_name(f".{target.name}{LOCK_NAME}")
    with _lock(path, target, wait):
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def is_locked(folder: Path) -> bool:
    """Whether a process seems to hold `folder`. It neither waits nor disturbs the holder."""
    return _is_held(folder / LOCK_NAME)


def busy_error(folder: Path) -> FolderBusyError:
    return _busy_error(folder / LOCK_NAME, folder)


@contextmanager
def _lock(path: Path, target: Path, wait: bool) -> Iterator[None]:
    if not _HOLDER.fullmatch(_holder(path)):
        raise InputError(f"{path} is no lock of treadle's. Choose another --out, or move it away.")
    while (descriptor := _take(path)) is None:
        if not wait:
            raise _busy_error(path, target)
        time.sleep(_POLL_SECONDS)
    with ExitStack() as cleanup:
        cleanup.callback(os.close, descriptor)
        os.ftruncate(descriptor, 0)
        os.pwrite(descriptor, f"{socket.gethostname()} {os.getpid()}".encode(), 0)
        os.fsync(descriptor)
        cleanup.callback(os.ftruncate, descriptor, 0)
        released = threading.Event()
        cleanup.callback(released.set)
        threading.Thread(target=_beat, args=(path, released), daemon=True).start()
        yield


def _take(path: Path) -> int | None:
    """The descriptor of the locked file, or None if another process has it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise InputError(f"Cannot write in {path.parent}: {error.strerror}.") from error
    with ExitStack() as cleanup, suppress(FileNotFoundError):
        cleanup.callback(os.close, descriptor)
        # The last holder may have deleted the file since it was opened here.
        if _acquire(descriptor, path) and os.path.samestat(os.fstat(descriptor), path.stat()):
            cleanup.pop_all()
            return descriptor
    return None


def _is_held(path: Path) -> bool:
    host, _, process = _holder(path).partition(" ")
    if not process.isdigit() or time.time() - path.stat().st_mtime > SILENCE_SECONDS:
        return False
    return host != socket.gethostname() or _is_alive(int(process))


def _busy_error(path: Path, target: Path) -> FolderBusyError:
    host, _, process = _holder(path).partition(" ")
    return FolderBusyError(
        f"{target} is in use by process {process or '?'} on {host or '?'}. "
        "Wait for it to end, or choose another --out."
    )


def _acquire(descriptor: int, path: Path) -> bool:
    kernel_decides = True
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            return False
        kernel_decides = False
    if kernel_decides and _holder(path).partition(" ")[0] == socket.gethostname():
        return True
    last_beat = path.stat().st_mtime_ns
    while _is_held(path):
        if path.stat().st_mtime_ns != last_beat:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _holder(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _is_alive(process: int) -> bool:
    """A killed process stays a zombie until it is reaped, which many containers never do."""
    try:
        return bool(psutil.Process(process).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error as error:
        return isinstance(error, psutil.AccessDenied)


def _beat(path: Path, released: threading.Event) -> None:
    while not released.wait(HEARTBEAT_SECONDS):
        with suppress(OSError):
            os.utime(path)
