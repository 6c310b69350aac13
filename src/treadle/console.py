"""Messages for people. They go to standard error, which leaves standard output to results."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def note(message: str) -> None:
    """Say something once per job, however many processes it has."""
    if os.environ.get("RANK", "0") == "0":
        print(message, file=sys.stderr, flush=True)


def warn(message: str) -> None:
    note(f"warning: {message}")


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
