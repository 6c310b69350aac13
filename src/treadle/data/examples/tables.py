"""Rows of CSV, TSV, xlsx, JSON, JSON Lines and Parquet files, as people save them."""

import csv
import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from treadle.console import warn
from treadle.data.examples.encodings import COMPRESSED_SUFFIXES, open_text
from treadle.data.examples.json_rows import read_json_rows
from treadle.data.examples.workbooks import read_sheets
from treadle.errors import InputError

_DELIMITED = (".csv", ".tsv", ".tab")
_JSON = (".json", ".jsonl", ".ndjson")
_WORKBOOKS = (".xlsx", ".xlsm")
TABLE_SUFFIXES = (*_DELIMITED, *_JSON, *_WORKBOOKS, ".parquet")
MAX_CELL_CHARACTERS = 1 << 24
HEADER_ROWS = 50
"""The header must be among this many first rows."""

HeaderTest = Callable[[Sequence[str]], bool]


@dataclass(frozen=True, slots=True)
class Record:
    values: dict[str, Any]
    """Cells of CSV and xlsx files are text. JSON and Parquet values keep their types."""
    origin: str
    number: int
    """What the user's spreadsheet or editor calls this row."""
    unit: str = "row"

    @property
    def place(self) -> str:
        return f"{self.origin}, {self.unit} {self.number}"


@dataclass(frozen=True)
class Table:
    columns: list[str]
    records: list[Record]

    def column(self, name: str) -> str | None:
        return find_column(self.columns, name)


def column_key(name: str) -> str:
    """A column's name without what people vary: case, spaces, hyphens and a final colon."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip(" :").casefold())


def find_column(columns: Iterable[str], name: str) -> str | None:
    """The column that `name` means. An exact match comes first."""
    matches = [column for column in columns if column_key(column) == column_key(name)]
    return name if name in matches else next(iter(matches), None)


def cell_text(value: Any) -> str:
    """Any value as text. A missing one is empty."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bytes):
        return value.decode("utf-8", "replace")
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def trim(text: str) -> str:
    """Text without the space around it. Several lines of code keep their first indentation."""
    stripped = text.strip()
    if "\n" not in stripped:
        return stripped
    indentation = text[: len(text) - len(text.lstrip())].rpartition("\n")[2]
    return indentation + stripped if indentation.startswith(("  ", "\t")) else stripped


def table_suffix(path: Path) -> str:
    """The extension that tells the format: `.jsonl` for `a.JSONL.gz`."""
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix in COMPRESSED_SUFFIXES else suffix


def read_table(path: Path, is_header: HeaderTest | None = None) -> Table:
    records = list(iter_records(path, is_header))
    return Table(list(dict.fromkeys(key for row in records for key in row.values)), records)


def iter_records(path: Path, is_header: HeaderTest | None = None) -> Iterator[Record]:
    """The rows that are not blank.

    The header is the first row that passes `is_header`, else the first as wide as the table.
    """
    suffix = table_suffix(path)
    if suffix in _JSON:
        return (Record(row, str(path), n, unit) for unit, n, row in read_json_rows(path))
    if suffix == ".parquet":
        return _parquet_records(path)
    if suffix in _WORKBOOKS:
        return _workbook_records(path, is_header)
    if suffix in (*_DELIMITED, ".txt"):  # Excel saves "Unicode text" with tabs, as .txt.
        return _delimited_records(path, is_header)
    raise InputError(
        f"{path}: cannot tell the format from '{suffix}'. Save it as one of "
        f"{', '.join(TABLE_SUFFIXES)}."
    )


def _parquet_records(path: Path) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
            rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield Record(row, str(path), number)
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from error


def _workbook_records(path: Path, is_header: HeaderTest | None) -> Iterator[Record]:
    sheets = {
        name: [[trim(cell) for cell in row] for row in rows]
        for name, rows in read_sheets(path).items()
        if any(map(any, rows))
    }
    named = [name for name, rows in sheets.items() if _named_header(rows, is_header) is not None]
    if len(candidates := named or list(sheets)) > 1:
        warn(f"{path}: only the sheet '{candidates[0]}' is read, not {candidates[1:]}.")
    for name in candidates[:1]:
        header = _header(sheets[name][:HEADER_ROWS], is_header)
        width = max(map(len, sheets[name]))
        yield from _records(path, (row + [""] * (width - len(row)) for row in sheets[name]), header)


def _delimited_records(path: Path, is_header: HeaderTest | None) -> Iterator[Record]:
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    heads = {delimiter: _head(path, delimiter) for delimiter in "\t;,|"}

    def fit(delimiter: str) -> tuple[bool, float]:
        head = heads[delimiter]
        header = _header(head, is_header)
        if not head or len(head[header]) < 2:
            return False, 0
        alike = sum(len(row) == len(head[header]) for row in head[header:])
        return _named_header(head, is_header) is not None, alike / len(head)

    delimiter = max(heads, key=fit)
    rows = _split(path, delimiter, quoted=delimiter != "\t" or not _is_plain_tsv(path))
    yield from _records(path, rows, _header(heads[delimiter], is_header))


def _split(path: Path, delimiter: str, *, quoted: bool, strict: bool = True) -> Iterator[list[str]]:
    number = 0
    with open_text(path) as file:
        reader = csv.reader(
            file,
            delimiter=delimiter,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=strict,
        )
        try:
            for number, row in enumerate(reader, 1):  # noqa: B007
                yield [trim(cell) for cell in row]
        except csv.Error as error:
            raise InputError(
                f"{path}, row {number + 1}: a cell opens a quote and does not close it at its end "
                f'({error}). Put the whole cell in quotes, and write a quote inside it as "".'
            ) from error


def _head(path: Path, delimiter: str) -> list[list[str]]:
    return list(islice(_split(path, delimiter, quoted=True, strict=False), HEADER_ROWS))


def _is_plain_tsv(path: Path) -> bool:
    """Whether quotes are ordinary characters here, as in files that scripts join with tabs."""
    with suppress(InputError):
        for _ in islice(_split(path, "\t", quoted=True), 100_000):
            pass
        return False
    return len({len(row) for row in _split(path, "\t", quoted=False) if any(row)}) == 1


def _named_header(rows: list[list[str]], is_header: HeaderTest | None) -> int | None:
    passing = (i for i, row in enumerate(rows[:HEADER_ROWS]) if is_header and is_header(row))
    return next(passing, None)


def _header(head: list[list[str]], is_header: HeaderTest | None) -> int:
    if (named := _named_header(head, is_header)) is not None:
        return named
    widths = [max((i + 1 for i, cell in enumerate(row) if cell), default=0) for row in head]
    counts = Counter(width for width in widths if width)
    usual = max(counts, key=lambda width: (counts[width], width), default=0)
    for index, row in enumerate(head):
        filled = sum(map(bool, row))
        if widths[index] >= usual and filled >= max(usual - 1, min(usual, 2)):
            return index
    return next((index for index, width in enumerate(widths) if width >= usual), 0)


def _records(path: Path, rows: Iterator[list[str]], header: int) -> Iterator[Record]:
    names = next(islice(rows, header, None), [])
    seen: Counter[str] = Counter()
    columns = {}
    for position, heading in enumerate(names):
        name = heading or ("index" if position == 0 else "")  # pandas leaves its index unnamed.
        seen[name] += 1
        if name:
            columns[name if seen[name] == 1 else f"{name} ({seen[name]})"] = position
    for number, row in enumerate(rows, header + 2):
        if any(row[len(names) :]):
            raise InputError(
                f"{path}, row {number} has {len(row)} cells, and the header (row {header + 1}) "
                f"has {len(names)}. Put quotes around each cell that holds the separator."
            )
        # Pasted tables bring a code fence along, and joined exports repeat the header.
        if any(row) and row != names and row != ["```"]:
            cells = row + [""] * (len(names) - len(row))
            yield Record({name: cells[at] for name, at in columns.items()}, str(path), number)
