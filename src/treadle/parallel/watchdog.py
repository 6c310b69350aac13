"""Ends a job in which some rank has died or is stuck, and says which.

A healthy job sends nothing. A rank that has waited for half the timeout starts to leave a note
in the run's folder, which is the one channel that no failing process can block. Independent workers
may be many steps apart, so those that still advance answer such a note with one of their own.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from treadle.errors import EXIT_FAILED, InputError
from treadle.files import read_json, remove_folder, write_json
from treadle.parallel.world import World

_NOTICE_SECONDS = 3.0  # For all survivors to leave their notes, and to read them.


class Watchdog:
    def __init__(
        self, world: World, folder: Path, timeout: float, record_failure: Callable[[str], None]
    ) -> None:
        self._world, self._timeout, self._record_failure = world, timeout, record_failure
        self._notes = folder / ".stalled"
        self._ended = threading.Event()
        self._held = ExitStack()

    def __enter__(self) -> Self:
        if self._world.size > 1:
            self._world.on_main(lambda: remove_folder(self._notes))
            self._held.enter_context(compiling_as_busy(self._world))
            watcher = threading.Thread(target=self._watch, daemon=True)
            watcher.start()
            # Left running, it could be the one to free the groups, which aborts an exiting Python.
            self._held.callback(watcher.join)
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._held.close()

    def explain_lost_connection(self) -> str:
        """Name the ranks that are gone, after a collective has failed."""
        self._leave_note()
        time.sleep(_NOTICE_SECONDS)
        gone = self._absent(self._read_notes(max_age=self._timeout))
        return f"{_ranks(gone)} died" if gone else "the ranks lost their connection"

    def _watch(self) -> None:
        ticks, since = -1, 0.0
        while not self._ended.wait(min(_NOTICE_SECONDS / 3, self._timeout / 10)):
            if self._world.ticks != ticks:
                ticks, since = self._world.ticks, time.monotonic()
            waited = time.monotonic() - since
            is_apart = self._world.across is not None
            is_waiting = waited > self._timeout / 2
            if is_waiting or (is_apart and self._is_awaited()):
                self._leave_note(is_waiting, is_advancing=is_apart and waited < self._timeout)
            if waited > self._timeout:
                self._judge(self._read_notes(max_age=self._timeout / 2))

    def _is_awaited(self) -> bool:
        notes = self._read_notes(max_age=self._timeout / 2) if self._notes.exists() else {}
        return any(note["is_waiting"] for note in notes.values())

    def _judge(self, notes: dict[int, dict[str, Any]]) -> None:
        culprits = self._absent(notes)
        if not culprits:
            if any(note["is_busy"] for note in notes.values()):
                return
            least = min(note["ticks"] for note in notes.values())
            culprits = [rank for rank, note in notes.items() if note["ticks"] == least]
        reason = f"{_ranks(culprits)} made no progress for {self._timeout:g} s (parallel.timeout)"
        if self._world.rank == min(notes, default=self._world.rank):
            print(f"error: {reason}. The same command resumes.", file=sys.stderr, flush=True)
            self._record_failure(reason)
        time.sleep(_NOTICE_SECONDS)
        os._exit(EXIT_FAILED)  # The main thread is inside a collective that will never return.

    def _absent(self, notes: dict[int, dict[str, Any]]) -> list[int]:
        return [rank for rank in range(self._world.size) if rank not in notes]

    def _leave_note(self, is_waiting: bool = True, *, is_advancing: bool = False) -> None:
        world = self._world
        # A pass compiles in several bursts, so the timeout counts from the last one's end.
        is_busy = is_advancing or world.was_busy(within_seconds=self._timeout)
        note = {"time": time.time(), "ticks": world.ticks, "is_busy": is_busy}
        note["is_waiting"] = is_waiting
        with suppress(OSError):
            self._notes.mkdir(exist_ok=True)
            write_json(self._notes / f"{world.rank}.json", note)

    def _read_notes(self, max_age: float) -> dict[int, dict[str, Any]]:
        notes = {}
        for rank in range(self._world.size):
            with suppress(InputError):
                notes[rank] = read_json(self._notes / f"{rank}.json")
        return {rank: n for rank, n in notes.items() if time.time() - n["time"] < max_age}


@contextmanager
def compiling_as_busy(world: World) -> Iterator[None]:
    """The compiler may take longer than the timeout, on the first step or on any with new sizes."""
    from torch._dynamo.callback import callback_handler

    compiling = ExitStack()

    def start(_: object) -> None:
        compiling.enter_context(world.busy())

    def end(_: object) -> None:
        compiling.close()

    callback_handler.register_start_callback(start)
    callback_handler.register_end_callback(end)
    try:
        yield
    finally:
        callback_handler.remove_start_callback(start)
        callback_handler.remove_end_callback(end)


def _ranks(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return ", ".join(f"rank {rank}" for rank in ranks[:8]) + more
