"""What readers have to say about their input: what they left out, and what they guessed."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

from treadle.console import note

_MOST_NAMED = 5
_collector: ContextVar[tuple[dict[str, None], bool] | None] = ContextVar("remarks", default=None)
_note_once = cache(note)


def remark(message: str) -> None:
    """Hand a message to the innermost `collected` block, or else print it once."""
    if (collector := _collector.get()) is None:
        _note_once(message)
        return
    messages, shown = collector
    if shown and message not in messages:
        note(message)
    messages[message] = None


@contextmanager
def collected(*, shown: bool = False) -> Iterator[Iterable[str]]:
    """The distinct remarks that are made inside the block."""
    messages: dict[str, None] = {}
    token = _collector.set((messages, shown))
    try:
        yield messages
    finally:
        _collector.reset(token)


def some_of(things: Iterable[object], most: int = _MOST_NAMED) -> str:
    """The first few for a message, and how many more there are."""
    names = list(map(str, things))
    listed = ", ".join(names[:most])
    return f"{listed} and {len(names) - most:,} more" if names[most:] else listed
