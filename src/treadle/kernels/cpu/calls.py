"""Putting off calls to the kernels, so that they run back to back.

A kernel flushes the interpreter from the core's cache. Python between two kernels therefore takes
several times as long as the same Python before both, and all other threads wait for it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_Call = tuple[Callable[..., object], tuple[Any, ...], object]
_queue: ContextVar[list[_Call] | None] = ContextVar("queue", default=None)


def call(function: Callable[..., object], *arguments: Any, holding: object = None) -> None:
    """Now, or in its turn within `queued`. `holding` owns the memory that the arguments name."""
    queue = _queue.get()
    if queue is None:
        function(*arguments)
    else:
        queue.append((function, arguments, holding))


@contextmanager
def queued() -> Iterator[None]:
    """Calls run as this ends. Until then their results hold no values, and only calls read them."""
    queue: list[_Call] = []
    token = _queue.set(queue)
    try:
        yield
    finally:
        _queue.reset(token)
    for function, arguments, _ in queue:
        call(function, *arguments, holding=queue)
