"""The rows of a file of any format, by the names of their columns."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from treadle.errors import InputError
from treadle.tables.cells import find_column
from treadle.tables.columnar import read_arrow_rows, read_parquet_rows
from treadle.tables.delimited import read_delimited
from treadle.tables.formats import (
    DEFAULTS,
    TABLE_SUFFIXES,
    Format,
    ReadOptions,
    format_of,
    own_suffix,
    read_head,
)
from treadle.tables.headers import HeaderTest, find_header, named_header
from treadle.tables.json_rows import read_json_rows
from treadle.tables.remarks import collected, remark, some_of
from treadle.tables.workbooks import Sheet, read_sheets


@dataclass(frozen=True, slots=True)
class RowLocation:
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
    def place(self) -> RowLocation:
        return RowLocation(self.origin, self.unit, self.number)


@dataclass(frozen=True)
class Table:
    columns: list[str]
    records: list[Record]

    def column(self, name: str) -> str | None:
        return find_column(self.columns, name)


def read_table(
    path: Path, is_header: HeaderTest | None = None, options: ReadOptions = DEFAULTS
) -> Table:
    records = list(iter_records(path, is_header, options))
    return Table(list(dict.fromkeys(key for row in records for key in row.values)), records)


def iter_records(
    path: Path,
    is_header: HeaderTest | None = None,
    options: ReadOptions = DEFAULTS,
    *,
    notes_repeats: bool = False,
) -> Iterator[Record]:
    """The rows that are not blank. `is_header` helps to find the header below any titles."""
    kind = format_of(path, options.encoding)
    if kind is Format.JSON:
        rows = read_json_rows(path, is_header, options.encoding, notes_repeats=notes_repeats)
        yield from (Record(row, str(path), number, unit) for unit, number, row in rows)
    elif kind in (Format.PARQUET, Format.ARROW):
        read = read_parquet_rows if kind is Format.PARQUET else read_arrow_rows
        yield from (Record(row, str(path), number) for number, row in enumerate(read(path), 1))
    elif kind is Format.WORKBOOK:
        yield from _workbook_records(path, is_header, options.sheet)
    elif kind is Format.DELIMITED or (kind is Format.PROSE and own_suffix(path) == ".txt"):
        # Excel saves "Unicode text" with tabs, as .txt.
        yield from _records(str(path), *read_delimited(path, is_header, options.encoding))
    else:
        raise InputError(
            f"{path} is {kind}, and no table that treadle reads. Save it as one of "
            f"{', '.join(TABLE_SUFFIXES)}."
        )


def first_records(
    path: Path, is_header: HeaderTest, options: ReadOptions, count: int = 3
) -> list[Record]:
    """A look at the first few rows, without remarks and without reading on to tell the encoding."""
    head = read_head(path)
    if options.encoding is None and head.isascii() and 0 not in head:
        options = replace(options, encoding="latin-1")
    with collected():
        return list(islice(iter_records(path, is_header, options), count))


def _workbook_records(
    path: Path, is_header: HeaderTest | None, wanted: str | None
) -> Iterator[Record]:
    sheets = read_sheets(path)
    chosen = _choose_sheets(path, sheets, is_header, wanted)
    others = [
        repr(name) for name, sheet in sheets.items() if name not in chosen and any(sheet.rows)
    ]
    if others or chosen[1:]:
        rest = f", and not {some_of(others)}" if others else ""
        remark(f"{path}: reading {some_of(map(repr, chosen))}{rest}. `sheet` chooses one.")
    for name in chosen:
        sheet = sheets[name]
        origin = f"{path}, sheet '{name}'" if chosen[1:] else str(path)
        for unit, hidden in (("rows", sheet.hidden_rows), ("columns", sheet.hidden_columns)):
            if hidden:
                remark(f"Not read in {origin} (hidden {unit}): {some_of(hidden)}.")
        if sheet.uncomputed:
            remark(
                f"warning: {origin} has formulas without a saved result, which read as empty: "
                f"{some_of(sheet.uncomputed)}. Open it in a spreadsheet, and save it again."
            )
        header = find_header(sheet.rows, is_header)
        # Beside a workbook's table, a cell is a remark and no sign of a stray separator.
        width = max(map(len, sheet.rows), default=0)
        yield from _records(origin, map(list, sheet.rows), header, width)


def _choose_sheets(
    path: Path, sheets: dict[str, Sheet], is_header: HeaderTest | None, wanted: str | None
) -> list[str]:
    """The named one, else the visible ones that have the columns, else the first."""
    if wanted is not None:
        if (name := find_column(sheets, wanted)) is None:
            raise InputError(
                f"{path} has no sheet '{wanted}', only {some_of(map(repr, sheets), 40)}."
            )
        return [name]
    shown = [name for name, sheet in sheets.items() if sheet.is_visible and any(sheet.rows)]
    fitting = [name for name in shown if named_header(sheets[name].rows, is_header) is not None]
    return fitting or shown[:1]


def _records(
    origin: str, rows: Iterator[list[str]], header: int, width: int = 0
) -> Iterator[Record]:
    """Up to `width`, a row may have more cells than the header."""
    names = next(islice(rows, header, None), [])
    seen: Counter[str] = Counter()
    columns = {}
    for position, heading in enumerate(names):
        name = heading or ("index" if position == 0 else "")  # pandas leaves its index unnamed.
        seen[name] += 1
        if name:
            columns[name if seen[name] == 1 else f"{name} ({seen[name]})"] = position
    width, named, unheaded = max(width, len(names)), set(columns.values()), set[int]()
    for number, row in enumerate(rows, header + 2):
        if any(row[width:]):
            raise InputError(
                f"{origin}, row {number} has {len(row)} cells, and the header (row {header + 1}) "
                f"has {len(names)}. Put quotes around each cell that holds the separator."
            )
        unheaded.update(at + 1 for at, cell in enumerate(row) if cell and at not in named)
        del row[len(names) :]
        # Pasted tables bring a code fence along, and joined exports repeat the header.
        if any(row) and row != names and row != ["```"]:
            cells = row + [""] * (len(names) - len(row))
            yield Record({name: cells[at] for name, at in columns.items()}, origin, number)
    if unheaded:
        remark(f"Not read in {origin} (columns without a heading): {some_of(sorted(unheaded))}.")
