"""The cells of a CSV or TSV file, whatever separates them."""

import csv
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TextIO

from treadle.errors import InputError
from treadle.tables.cells import trim
from treadle.tables.headers import HEADER_ROWS, HeaderTest, find_header, named_header
from treadle.tables.text_files import open_text

MAX_CHARACTERS = 1 << 24
"""Of a line, and of a cell that spans several."""
MAX_COLUMNS = 16_384


def read_delimited(
    path: Path, is_header: HeaderTest | None, encoding: str | None
) -> tuple[Iterator[list[str]], int]:
    """All the rows, and which of them is the header."""
    csv.field_size_limit(MAX_CHARACTERS)
    heads = {delimiter: _head(path, encoding, delimiter) for delimiter in "\t;,|"}

    def fit(delimiter: str) -> tuple[bool, float]:
        head = heads[delimiter]
        header = find_header(head, is_header)
        if not head or len(head[header]) < 2:
            return False, 0
        alike = sum(len(row) == len(head[header]) for row in head[header:])
        return named_header(head, is_header) is not None, alike / len(head)

    delimiter = max(heads, key=fit)
    quoted = delimiter != "\t" or not _is_plain_tsv(path, encoding)
    rows = _rows(path, encoding, delimiter, quoted=quoted)
    return rows, find_header(heads[delimiter], is_header)


def _head(path: Path, encoding: str | None, delimiter: str) -> list[list[str]]:
    """The first rows under a separator that may be the wrong one, so that no quote is a fault."""
    head = []
    with open_text(path, encoding) as file, suppress(csv.Error):
        reader = csv.reader(_lines(path, file), delimiter=delimiter, skipinitialspace=True)
        for row in islice(reader, HEADER_ROWS):
            head.append([trim(cell) for cell in row[:MAX_COLUMNS]])
    return head


def _rows(path: Path, encoding: str | None, delimiter: str, *, quoted: bool) -> Iterator[list[str]]:
    number = 0
    with open_text(path, encoding) as file:
        reader = csv.reader(
            _lines(path, file),
            delimiter=delimiter,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=True,
        )
        try:
            for number, row in enumerate(reader, 1):
                if len(row) > MAX_COLUMNS:
                    raise InputError(
                        f"{path}, row {number} is over the limit of {MAX_COLUMNS:,} cells. "
                        "Put quotes around each cell that holds the separator."
                    )
                yield [trim(cell) for cell in row]
        except csv.Error as error:
            within = f"within the limit of {MAX_CHARACTERS:,} characters"
            raise InputError(
                f"{path}, row {number + 1}: a cell opens a quote and does not close it "
                f"{within if 'limit' in str(error) else 'at its end'}. Put the whole cell in "
                'quotes, and write a quote inside it as "".'
            ) from error


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_CHARACTERS:
            raise InputError(
                f"{path}, line {number} is over the limit of {MAX_CHARACTERS:,} characters. "
                "Save so long a text as a file of its own."
            )
        yield line


def _is_plain_tsv(path: Path, encoding: str | None) -> bool:
    """Whether quotes are ordinary characters here, as in files that scripts join with tabs."""
    with suppress(InputError):
        for _ in islice(_rows(path, encoding, "\t", quoted=True), 100_000):
            pass
        return False
    return len({len(row) for row in _rows(path, encoding, "\t", quoted=False) if any(row)}) == 1
