"""Every finished request, so that none is sent twice.

Each process appends to a file of its own, which is safe on any shared file system. The index is
built anew at each start, and lies on the local disk.
"""

import json
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from pathlib import Path

from treadle.files import to_json
from treadle.locks import name_lock
from treadle.study.writer import Ask, Reply

_SYNC_SECONDS = 1.0


@contextmanager
def open_journal(folder: Path, name: str) -> Iterator["Journal"]:
    path = folder / f"{name}.jsonl"
    with ExitStack() as stack:
        stack.enter_context(name_lock(path))
        yield Journal(path, stack.enter_context(closing(sqlite3.connect(""))), stack)


class Journal:
    def __init__(self, path: Path, index: sqlite3.Connection, stack: ExitStack) -> None:
        self._path, self._index, self._synced = path, index, 0.0
        self._file = stack.enter_context(path.open("a+b"))
        stack.callback(self.sync)
        self._file.seek(max(0, self._file.tell() - 1))
        if self._file.read(1) not in (b"", b"\n"):  # A kill cut the last line short.
            self._file.write(b"\n")
            self._file.flush()
        index.execute("CREATE TABLE replies (key PRIMARY KEY, file, offset) WITHOUT ROWID")
        self._read_to: dict[str, int] = {}
        self.requests = self.prompt_tokens = self.completion_tokens = 0
        self.refresh()

    def refresh(self) -> None:
        """Take in what any process has added."""
        for path in sorted(self._path.parent.glob("[!.]*.jsonl")):
            with path.open("rb") as file:
                offset = file.seek(self._read_to.get(path.name, 0))
                for line in file:
                    if not line.endswith(b"\n"):
                        break
                    if entry := _parse(line):
                        self._enter(*entry, path.name, offset)
                    offset += len(line)
            self._read_to[path.name] = offset

    def get(self, key: str) -> Reply | None:
        query = "SELECT file, offset FROM replies WHERE key = ?"
        if (place := self._index.execute(query, [key]).fetchone()) is None:
            return None
        with self._path.with_name(place[0]).open("rb") as file:
            file.seek(place[1])
            return Reply(**json.loads(file.readline())["reply"])

    def add(self, ask: Ask, reply: Reply) -> None:
        line = to_json({"key": ask.key, "document": ask.document, "reply": asdict(reply)})
        offset = self._file.seek(0, os.SEEK_END)
        self._file.write(f"{line}\n".encode())
        self._file.flush()
        self._enter(ask.key, reply, self._path.name, offset)
        self._read_to[self._path.name] = self._file.tell()
        if time.monotonic() - self._synced > _SYNC_SECONDS:
            self.sync()

    def sync(self) -> None:
        os.fsync(self._file.fileno())
        self._synced = time.monotonic()

    def _enter(self, key: str, reply: Reply, file: str, offset: int) -> None:
        self._index.execute("INSERT OR IGNORE INTO replies VALUES (?, ?, ?)", [key, file, offset])
        self.requests += 1
        self.prompt_tokens += reply.prompt_tokens
        self.completion_tokens += reply.completion_tokens


def _parse(line: bytes) -> tuple[str, Reply] | None:
    try:
        entry = json.loads(line)
        return entry["key"], Reply(**entry["reply"])
    except (ValueError, KeyError, TypeError):  # Cut short, so it is asked for again.
        return None
