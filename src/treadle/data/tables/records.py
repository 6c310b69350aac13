"""The rows of a file of any format, by the names of their columns."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from treadle.console import warn
from treadle.data.tables.cells import find_column
from treadle.data.tables.delimited import read_delimited
from treadle.data.tables.headers import HeaderTest, find_header, named_header
from treadle.data.tables.json_rows import read_json_rows
from treadle.data.tables.workbooks import read_sheets
from treadle.data.text_files import COMPRESSED_SUFFIXES
from treadle.errors import InputError

_DELIMITED = (".csv", ".tsv", ".tab")
_JSON = (".json", ".jsonl", ".ndjson")
_WORKBOOKS = (".xlsx", ".xlsm")
TABLE_SUFFIXES = (*_DELIMITED, *_JSON, *_WORKBOOKS, ".parquet")
SPREADSHEET_SUFFIXES = (*_DELIMITED, *_WORKBOOKS, ".xls", ".ods", ".numbers")
"""Those that are not among the tables' are refused, with the formats to save them in."""
_warn_once = cache(warn)


@dataclass(frozen=True, slots=True)
class Place:
    """Where the user finds a row."""

    origin: str
    unit: str
    number: int

    def __str__(self) -> str:
        return f"{self.origin}, {self.unit} {self.number}"


@dataclass(frozen=True, slots=True)
class Record:
    values: dict[str, Any]
    """Cells of CSV and xlsx files are text. JSON and Parquet values keep their types."""
    origin: str
    number: int
    """What the user's spreadsheet or editor calls this row."""
    unit: str = "row"

    @property
    def place(self) -> Place:
        return Place(self.origin, self.unit, self.number)


@dataclass(frozen=True)
class Table:
    columns: list[str]
    records: list[Record]

    def column(self, name: str) -> str | None:
        return find_column(self.columns, name)


def is_table(path: Path) -> bool:
    """Whether a file is meant as one, even if it must first be saved in another format."""
    return table_suffix(path) in (*TABLE_SUFFIXES, *SPREADSHEET_SUFFIXES)


def table_suffix(path: Path) -> str:
    """The extension that tells the format: `.jsonl` for `a.JSONL.gz`."""
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix in COMPRESSED_SUFFIXES else suffix


def read_table(path: Path, is_header: HeaderTest | None = None) -> Table:
    records = list(iter_records(path, is_header))
    return Table(list(dict.fromkeys(key for row in records for key in row.values)), records)


def iter_records(path: Path, is_header: HeaderTest | None = None) -> Iterator[Record]:
    """The rows that are not blank. `is_header` helps to find the header below any titles."""
    suffix = table_suffix(path)
    if suffix in _JSON:
        yield from (Record(row, str(path), n, unit) for unit, n, row in read_json_rows(path))
    elif suffix == ".parquet":
        yield from _parquet_records(path)
    elif suffix in _WORKBOOKS:
        yield from _workbook_records(path, is_header)
    elif suffix in (*_DELIMITED, ".txt"):  # Excel saves "Unicode text" with tabs, as .txt.
        yield from _records(path, *read_delimited(path, is_header))
    else:
        raise InputError(
            f"{path}: treadle reads no table whose name ends in '{suffix}'. Save it as one of "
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
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise InputError(
            f"{path} is not a readable Parquet file ({error}). Copy or save it again."
        ) from error


def _workbook_records(path: Path, is_header: HeaderTest | None) -> Iterator[Record]:
    sheets = {name: rows for name, rows in read_sheets(path).items() if any(rows)}
    named = [name for name, rows in sheets.items() if named_header(rows, is_header) is not None]
    if len(candidates := named or list(sheets)) > 1:
        _warn_once(
            f"{path}: only the sheet '{candidates[0]}' is read, not {candidates[1:]}. Move "
            "another to the front to read that one."
        )
    for name in candidates[:1]:
        rows = sheets[name]
        header = find_header(rows, is_header)
        # Beside a workbook's table, a cell is a remark and no sign of a stray separator.
        yield from _records(path, (row[: len(rows[header])] for row in rows), header)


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
