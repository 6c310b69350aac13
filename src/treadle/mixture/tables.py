"""Users' tables of numbers: a column of names, and a column for each source or score."""

import difflib
import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from treadle.console import note, warn
from treadle.errors import InputError
from treadle.mixture.columns import is_setting, weight_columns
from treadle.mixture.weights import Array, normalise
from treadle.reports.tables import undefused
from treadle.sections.fields import parse_count
from treadle.tables.cells import cell_text, find_column, list_columns
from treadle.tables.numbers import has_decimal_comma, number_text
from treadle.tables.records import Record, Table, read_table

_MISSING = ("", "nan", "na", "n/a", "#n/a", "null", "none", "-", "inf")
_NUMERIC = re.compile(r"[-+]?[.,]?\d[\d.,'_ ]*(e[-+]?\d+)? ?[%kmbt]?")


@dataclass(frozen=True)
class Numbers:
    names: list[str]
    columns: list[str]
    values: Array
    """[names, columns]; NaN where a cell is empty."""


def read_runs(
    mixtures: Path, scores: Path, sources: Sequence[str] = (), targets: Sequence[str] = ()
) -> tuple[Numbers, Numbers]:
    """The runs' weights and their scores. Without `sources` or `targets`, those are found."""
    ours, theirs = _read(mixtures), _read(scores)
    our_key, their_key = _join_keys(mixtures, ours, scores, theirs)
    given = [column for column in ours.columns if column != our_key]
    columns = _named(mixtures, given, sources) or _find_weights(mixtures, ours, given)
    if len(columns) < 2:
        raise InputError(f"{mixtures} needs a column of names and at least two sources.")
    _tell_unread(mixtures, given, columns)
    weights = Numbers(_names(ours, our_key), columns, _weights(ours, columns))

    given = [column for column in theirs.columns if column != their_key]
    if scores.samefile(mixtures):
        given = [column for column in given if column not in columns]
    found = [column for column in given if _is_numeric(theirs, column) and not is_setting(column)]
    columns = _named(scores, given, targets) or found
    if not columns:
        raise InputError(f"{scores} has no column of scores. Name one with --target.")
    _tell_unread(scores, given, columns)
    return weights, Numbers(_names(theirs, their_key), columns, _numbers(theirs, columns))


def read_mixtures(path: Path, sources: Sequence[str]) -> Numbers:
    """Rows of weights for `sources`, in that order, scaled to sum to 1."""
    table = _read(path)
    columns = [_column(path, table.columns, name) for name in sources]
    others = [column for column in table.columns if column not in columns]
    key = next((column for column in others if _can_name(table, column)), None)
    if key is None and table.columns[0] in others:
        key = table.columns[0]
    for column in others:
        if column != key and _is_numeric(table, column) and not is_setting(column):
            raise InputError(f"{path}: '{column}' is not one of the sources. Remove that column.")
    names = _names(table, key) if key else [f"row-{record.number}" for record in table.records]
    return Numbers(names, list(sources), _weights(table, columns))


def read_sizes(path: Path, sources: Sequence[str]) -> dict[str, int]:
    """The tokens of each source, from a table with the columns `source` and `tokens`."""
    table = _read(path)
    column = _column(path, table.columns, "tokens")
    key = table.column("source") or next(one for one in table.columns if one != column)
    records = dict(zip(_names(table, key), table.records, strict=True))
    sizes = {}
    for source in sources:
        if (name := find_column(records, source)) is None:
            raise InputError(f"{path} has no row for the source '{source}'. Add one.")
        try:
            sizes[source] = parse_count(cell_text(records[name].values.get(column)))
        except ValueError as error:
            raise InputError(f"{records[name].place}: {error}.") from None
    return sizes


def _read(path: Path) -> Table:
    table = read_table(path)
    records = [
        replace(record, values={undefused(key): cell for key, cell in record.values.items()})
        for record in table.records
    ]
    table = Table(list(map(undefused, table.columns)), records)
    # A spreadsheet's empty margin is read as a first column.
    if table.columns and not any(_cells(table, table.columns[0])):
        table = Table(table.columns[1:], table.records)
    if len(table.columns) < 2 or not table.records:
        raise InputError(
            f"{path} needs a header, and rows that hold a name and at least one number."
        )
    return table


def _join_keys(mixtures: Path, ours: Table, scores: Path, theirs: Table) -> tuple[str, str]:
    """The column of each table that names the runs."""
    our_names, their_names = (
        {
            column: set(_cells(table, column)) - {""}
            for column in table.columns
            if column == table.columns[0] or _can_name(table, column)
        }
        for table in (ours, theirs)
    )
    pairs = [(a, b) for a in our_names for b in their_names if our_names[a] & their_names[b]]
    if not pairs:
        first, second = (_cells(table, table.columns[0])[0] for table in (ours, theirs))
        raise InputError(
            f"{mixtures} and {scores} are joined on the names of their runs, and share no name: "
            f"one starts with '{first}' and the other with '{second}'."
        )

    def merit(pair: tuple[str, str]) -> tuple[bool, bool]:
        # Names go before row numbers, which match whatever the order of the rows.
        can_name = _can_name(ours, pair[0]) and _can_name(theirs, pair[1])
        return can_name, not _is_numeric(ours, pair[0])

    return max(pairs, key=merit)


def _can_name(table: Table, column: str) -> bool:
    """Whether each row has a word or a whole number of its own there."""
    cells = _cells(table, column)
    if len(set(cells) - {""}) < len(cells):
        return False
    is_first = column == table.columns[0]
    is_counter = all(map(str.isdecimal, cells)) and (is_first or is_setting(column))
    return is_counter or not _is_numeric(table, column)


def _is_numeric(table: Table, column: str) -> bool:
    """Whether it is meant to hold numbers, so that a bad cell is an error and not a remark."""
    cells = [number_text(record.values.get(column)) for record in table.records]
    filled = [cell for cell in cells if cell not in _MISSING]
    return bool(filled) and 2 * sum(bool(_NUMERIC.fullmatch(c)) for c in filled) >= len(filled)


def _find_weights(path: Path, table: Table, given: Sequence[str]) -> list[str]:
    numeric = [column for column in given if _is_numeric(table, column)]
    if found := weight_columns(numeric, _numbers(table, numeric)):
        return found
    if doubtful := next(filter(is_setting, numeric), None):
        raise InputError(
            f"{path}: its rows have no common total, so '{doubtful}' may be a source or a setting. "
            "Remove that column, or name each source with --source."
        )
    warn(
        f"{path}: its rows have no common total, so each of {list_columns(numeric)} is taken for "
        "a source. If one is none, name the sources with --source."
    )
    return numeric


def _tell_unread(path: Path, given: Sequence[str], read: Sequence[str]) -> None:
    if unread := [column for column in given if column not in read]:
        note(f"{path}: not read: {list_columns(unread)}.")


def _weights(table: Table, columns: Sequence[str]) -> Array:
    weights = _numbers(table, columns)
    for record, row in zip(table.records, weights, strict=True):
        for column, weight in zip(columns, row, strict=True):
            if not weight >= 0:
                raise InputError(f"{record.place}: '{column}' needs a weight of 0 or more.")
        if not row.any():
            raise InputError(f"{record.place}: every weight is 0. Remove the row.")
    return normalise(weights)


def _named(path: Path, columns: Sequence[str], names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(_column(path, columns, name) for name in names))


def _column(path: Path, columns: Sequence[str], name: str) -> str:
    if found := find_column(columns, name):
        return found
    close = [column for column in columns if name.casefold() in column.casefold()]
    close = close or difflib.get_close_matches(name, columns, n=1)
    hint = f"Did you mean '{close[0]}'?" if close else f"It has {', '.join(columns[:30])}."
    raise InputError(f"{path} has no column '{name}'. {hint}")


def _cells(table: Table, column: str) -> list[str]:
    texts = (cell_text(record.values.get(column)) for record in table.records)
    return [undefused(unicodedata.normalize("NFKC", text).strip()) for text in texts]


def _names(table: Table, key: str) -> list[str]:
    seen: dict[str, Record] = {}
    for name, record in zip(_cells(table, key), table.records, strict=True):
        if not name or name in seen:
            problem = f"repeats {seen[name].unit} {seen[name].number}" if name else "is empty"
            raise InputError(f"{record.place}: '{key}' {problem}. Each row needs its own name.")
        seen[name] = record
    return list(seen)


def _numbers(table: Table, columns: Sequence[str]) -> Array:
    cells = [
        [number_text(record.values.get(column)) for column in columns] for record in table.records
    ]
    # "1,234" could be either, so another cell has to show that the comma is the decimal mark.
    decimal_comma = any(has_decimal_comma(cell) for row in cells for cell in row)
    values = np.empty((len(cells), len(columns)))
    for (row, column), _ in np.ndenumerate(values):
        cell = cells[row][column]
        try:
            values[row, column] = _number(cell.replace(",", ".") if decimal_comma else cell)
        except ValueError:
            raise InputError(
                f"{table.records[row].place}: '{columns[column]}' holds {cell[:40]!r}. Write a "
                "plain number such as 1234.5, or remove the column."
            ) from None
    return values


def _number(text: str) -> float:
    if text in _MISSING:
        return math.nan
    number = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if not abs(number) < 1e100:
        raise ValueError(text)
    return number
