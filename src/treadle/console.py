"""Messages for people. They go to standard error, which leaves standard output to results."""

import errno
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, TextIO


def note(message: str) -> None:
    """Say something once per job, however many processes it has."""
    if os.environ.get("RANK", "0") == "0":
        print(message, file=sys.stderr, flush=True)


def warn(message: str) -> None:
    note(f"warning: {message}")


@contextmanager
def outliving(*names: Literal["stdout", "stderr"]) -> Iterator[None]:
    """Go on when these streams take no more: a closed pipe or terminal, or a log on a full disk."""
    with ExitStack() as restore:
        for name in names:
            stream = getattr(sys, name)
            restore.callback(setattr, sys, name, stream)
            # None if the process began with it closed, as after `2>&-`.
            log = _Log(stream or restore.enter_context(open(os.devnull, "w")))  # noqa: PTH123
            restore.callback(log.flush)
            setattr(sys, name, log)
        yield


class _Log:
    """A stream that drops what it cannot write."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._dropping():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._dropping():
            self._stream.flush()

    @contextmanager
    def _dropping(self) -> Iterator[None]:
        try:
            yield
        except ValueError:
            if not self._stream.closed:
                raise
        except OSError as error:
            if error.errno in (errno.EPIPE, errno.EIO):  # For good. Python's exit would fail on it.
                with open(os.devnull, "w") as nowhere:  # noqa: PTH123
                    os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def without_logged_warnings() -> Iterator[None]:
    """For importing torchao, as transformers' models do: it warns of kernels that we never use."""
    earlier = logging.root.manager.disable
    logging.disable(max(earlier, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(earlier)


def short_count(count: float) -> str:
    """20403520 -> '20.4M'."""
    for suffix, size in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("K", 1e3)):
        if abs(count) >= size * 0.9995:
            return f"{count / size:.3g}{suffix}"
    return f"{count:.3g}"
