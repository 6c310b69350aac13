"""Users' tables of numbers: a column of names, then a column for each source or score."""

import difflib
import math
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from treadle.campaign.numbers import has_decimal_comma, number_text
from treadle.data.tables.cells import cell_text, find_column
from treadle.data.tables.records import Record, Table, read_table
from treadle.errors import InputError
from treadle.mixture.weights import Array, normalise
from treadle.recipe.fields import parse_count
from treadle.reports.tables import undefused

_MISSING = ("", "nan", "na", "n/a", "#n/a", "null", "none", "-", "inf")


@dataclass(frozen=True)
class Numbers:
    names: list[str]
    columns: list[str]
    values: Array
    """[names, columns]; NaN where a cell is empty."""


def read_scores(path: Path, wanted: Sequence[str] = ()) -> Numbers:
    """The `wanted` columns, or all."""
    table = _read(path)
    columns = [_column(path, table.columns[1:], name) for name in wanted] or table.columns[1:]
    columns = list(dict.fromkeys(columns))
    return Numbers(_names(table), columns, _numbers(table, columns))


def read_mixtures(path: Path, sources: Sequence[str] | None = None) -> Numbers:
    """Rows of weights, scaled to sum to 1. With `sources`, those columns in that order."""
    table = _read(path)
    nameless = sources is not None and find_column(sources, table.columns[0]) is not None
    given = table.columns if nameless else table.columns[1:]
    columns = [_column(path, given, name) for name in sources] if sources else given
    if unknown := [column for column in given if column not in columns]:
        raise InputError(f"{path}: '{unknown[0]}' is not one of the sources. Remove that column.")
    weights = _numbers(table, columns)
    for record, row in zip(table.records, weights, strict=True):
        for column, weight in zip(columns, row, strict=True):
            if not weight >= 0:
                raise InputError(f"{record.place}: '{column}' needs a weight of 0 or more.")
        if not row.any():
            raise InputError(f"{record.place}: every weight is 0. Remove the row.")
    names = [f"row-{record.number}" for record in table.records] if nameless else _names(table)
    return Numbers(names, list(sources or columns), normalise(weights))


def read_sizes(path: Path, sources: Sequence[str]) -> dict[str, int]:
    """The tokens of each source, from a table with the columns `source` and `tokens`."""
    table = _read(path)
    column = _column(path, table.columns[1:], "tokens")
    records = dict(zip(_names(table), table.records, strict=True))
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
    if table.columns and not any(cell_text(r.values.get(table.columns[0])) for r in table.records):
        table = Table(table.columns[1:], table.records)
    if len(table.columns) < 2 or not table.records:
        raise InputError(
            f"{path} needs a header, and rows that hold a name and then at least one number."
        )
    return table


def _column(path: Path, columns: Sequence[str], name: str) -> str:
    if found := find_column(columns, name):
        return found
    close = [column for column in columns if name.casefold() in column.casefold()]
    close = close or difflib.get_close_matches(name, columns, n=1)
    hint = f"Did you mean '{close[0]}'?" if close else f"It has {', '.join(columns[:30])}."
    raise InputError(f"{path} has no column '{name}' after its first. {hint}")


def _names(table: Table) -> list[str]:
    key = table.columns[0]
    seen: dict[str, Record] = {}
    for record in table.records:
        name = unicodedata.normalize("NFKC", cell_text(record.values.get(key))).strip()
        name = undefused(name)
        if not name or name in seen:
            problem = f"repeats {seen[name].unit} {seen[name].number}" if name else "is empty"
            raise InputError(
                f"{record.place}: '{key}' {problem}. The first column needs a different name in "
                "each row."
            )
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
