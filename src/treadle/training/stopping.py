"""The reasons for which a run saves and stops early."""

import signal
import threading
import time
from types import FrameType
from typing import Any, Self

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)


class Stopper:
    """Notes signals while it is entered. The step under way always completes."""

    def __init__(self, started: float, time_limit: float | None, stop_at: int | None) -> None:
        self._deadline = started + time_limit if time_limit else float("inf")
        self._stop_at = stop_at or float("inf")
        self._signal: str | None = None
        self._earlier_handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._earlier_handlers = {
                each: signal.signal(each, self._note) for each in STOP_SIGNALS
            }
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, handler)

    def is_past(self, step: int) -> bool:
        return step >= self._stop_at

    def reason(self, step: int) -> str | None:
        if self.is_past(step):
            return f"--stop-at {self._stop_at}"
        return "train.time_limit" if time.monotonic() >= self._deadline else self._signal

    def _note(self, number: int, _frame: FrameType | None) -> None:
        self._signal = signal.Signals(number).name
