"""A copy on disk of rows that are streamed, so that none has to be fetched twice."""

import gzip
import json
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from treadle.files import atomic_file
from treadle.tables.cells import cell_text

Rows = Generator[dict[str, Any]]
_END = b"null\n"


def kept_rows(path: Path, stream: Callable[[], Rows]) -> Rows:
    """The rows of `stream`, from the copy at `path` as far as an earlier reader has come."""
    delivered = 0
    with suppress(FileNotFoundError), gzip.open(path) as file:
        for line in file:
            if line == _END:
                return
            delivered += 1
            yield json.loads(line)
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        atomic_file(path) as scratch,
        gzip.open(scratch, "wb", compresslevel=1) as copy,
        closing(stream()) as rows,
        suppress(GeneratorExit),  # A reader that has enough keeps what it has read.
    ):
        for number, row in enumerate(rows):
            copy.write(line := f"{json.dumps(row, default=cell_text)}\n".encode())
            if number >= delivered:
                yield json.loads(line)
        copy.write(_END)
