"""The reasons for which a run saves and stops early."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Self

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class Stopper:
    """Notes signals while it is entered. The step under way always completes."""

    def __init__(self, started: float, time_limit: float | None, stop_at: int | None) -> None:
        self._deadline = started + time_limit if time_limit else float("inf")
        self._stop_at = stop_at or float("inf")
        self._signal: str | None = None
        self._held = ExitStack()

    def __enter__(self) -> Self:
        self._held.enter_context(handling(self._note))
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def is_past(self, step: int) -> bool:
        return step >= self._stop_at

    def reason(self, step: int) -> str | None:
        if self.is_past(step):
            return f"--stop-at {self._stop_at}"
        return "train.time_limit" if time.monotonic() >= self._deadline else self._signal

    def _note(self, number: int) -> None:
        self._signal = signal.Signals(number).name


@dataclass
class _Handler:
    receive: Callable[[int], None]
    earlier: Any

    def __call__(self, number: int, _frame: object) -> None:
        self.receive(number)


def handle(receive: Callable[[int], None]) -> dict[signal.Signals, Any]:
    """Send the stop signals to `receive` from here on, and return their earlier handlers."""
    earlier = {number: signal.getsignal(number) or signal.SIG_DFL for number in STOP_SIGNALS}
    if earlier[signal.SIGHUP] == signal.SIG_IGN:  # Under nohup, a hang-up is no request to stop.
        del earlier[signal.SIGHUP]
    for number, handler in earlier.items():
        signal.signal(number, _Handler(receive, handler))
    return earlier


@contextmanager
def handling(receive: Callable[[int], None]) -> Iterator[None]:
    """Send the stop signals to `receive` for a while. Python allows it only in the main thread."""
    earlier = handle(receive) if threading.current_thread() is threading.main_thread() else {}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


_forking = threading.local()


def _hold_signals() -> None:
    """A pool may end a worker at once, and the signal must wait for the worker's own handler."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)


def _release_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _leave_handlers() -> None:
    """A forked child has no run to save, and its parent counts on SIGTERM to end it."""
    for number in STOP_SIGNALS:
        while isinstance(handler := signal.getsignal(number), _Handler):
            signal.signal(number, handler.earlier)
    _release_signals()


os.register_at_fork(
    before=_hold_signals, after_in_parent=_release_signals, after_in_child=_leave_handlers
)
