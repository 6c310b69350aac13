"""The signals that ask a run to save and stop, in the processes around the run."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from treadle.training.stopping import STOP_SIGNALS


@contextmanager
def handling(handler: Callable[[int], None]) -> Iterator[None]:
    """Send those signals to `handler`. Python allows that only in the main thread."""
    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                earlier = signal.signal(number, lambda received, _: handler(received))
                restore.callback(signal.signal, number, earlier)
        yield


def interrupt(_number: int) -> None:
    """A handler that treats every such signal as Ctrl-C."""
    raise KeyboardInterrupt
