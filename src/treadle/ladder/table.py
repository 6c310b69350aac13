"""Users' tables of runs: the columns `parameters`, `tokens` and `loss`."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

from treadle.console import warn
from treadle.errors import InputError
from treadle.ladder.law import Runs
from treadle.ladder.sweeps import Row, best_settings
from treadle.tables.cells import find_column, list_columns
from treadle.tables.numbers import has_decimal_comma, number_text
from treadle.tables.records import Record, read_table
from treadle.tables.remarks import collected, some_of

_NAMES = {
    "parameters": ("parameters", "params", "n_params", "num_params", "num_parameters"),
    "tokens": ("tokens", "n_tokens", "num_tokens", "training_tokens"),
    "loss": ("loss", "val_loss", "validation_loss", "eval_loss", "final_loss"),
}
_DIVERGED = ("nan", "inf", "infinity", "diverged")
_NO_LOSS = (*_DIVERGED, "", "na", "n/a", "#n/a", "null", "none", "-")
_GROUPED = re.compile(r"[1-9]\d{0,2}([,' _])\d{3}(\1\d{3})*([.,]\d+)?")
_POINTED = re.compile(r"[1-9]\d{0,2}(\.\d{3})+")
_SCALES = {"k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}
_UNIT = re.compile(r"(.+?)(?:\s*[(\[]|_)([kmbt])(?:illions?)?[)\]]?", re.IGNORECASE)
_FEWEST = 1000
"""A smaller count is in millions or billions, and does not say which."""


def read_runs(path: Path) -> Runs:
    """Each size and length at its best setting. Rows without a loss are left out."""
    rows, left_out = [], []
    for record, (parameters, tokens, loss) in _read(path, list(_NAMES)):
        if loss in _NO_LOSS:
            left_out.append(record.number)
            if loss not in _DIVERGED or not (parameters and tokens):
                continue
        sizes = _count(record, "parameters", parameters), _count(record, "tokens", tokens)
        rows.append(Row(record, *sizes, math.inf if loss in _DIVERGED else _loss(record, loss)))
    if left_out:
        warn(f"{path}: rows without a loss are left out: {some_of(left_out)}.")
    finished = [row for row in best_settings(rows) if math.isfinite(row.loss)]
    return Runs.of([(row.parameters, row.tokens, row.loss) for row in finished])


def read_sizes(path: Path) -> list[tuple[float, float]]:
    """The parameters and tokens of each row."""
    return [
        (_count(record, "parameters", parameters), _count(record, "tokens", tokens))
        for record, (parameters, tokens) in _read(path, ["parameters", "tokens"])
    ]


def _read(path: Path, wanted: list[str]) -> list[tuple[Record, list[str]]]:
    def is_header(cells: Sequence[str]) -> bool:
        return all(_column(cells, name) for name in wanted)

    with collected(shown=True):
        table = read_table(path, is_header)
    if not table.records:
        raise InputError(f"{path} needs the header {', '.join(wanted)}, and a row for each run.")
    found = []
    for name in wanted:
        if (column := _column(table.columns, name)) is None:
            raise InputError(f"{path} has no column '{name}', only {list_columns(table.columns)}.")
        found.append(column)
    rows = [[number_text(record.values.get(c)) for c, _ in found] for record in table.records]
    # "33.192" could be either, so another count has to show that points separate thousands.
    if any(_POINTED.fullmatch(cell) and cell.count(".") > 1 for row in rows for cell in row[:2]):
        for row in rows:
            row[:2] = (c.replace(".", "") if _POINTED.fullmatch(c) else c for c in row[:2])
    for row in rows:
        for index, (_, unit) in enumerate(found):
            row[index] += unit if row[index][-1:].isdigit() else ""
    return list(zip(table.records, rows, strict=True))


def _column(columns: Sequence[str], name: str) -> tuple[str, str] | None:
    """The column, and the unit that a header such as `Tokens (B)` gives its counts."""
    if column := find_column(columns, *_NAMES[name]):
        return column, ""
    for column in columns:
        match = _UNIT.fullmatch(column.strip())
        if match and name != "loss" and find_column([match[1]], *_NAMES[name]):
            return column, match[2].lower()
    return None


def _count(record: Record, name: str, text: str) -> float:
    scale = _SCALES.get(text[-1:], 1.0)
    digits = text.rstrip("".join(_SCALES)).strip() if scale > 1 else text
    if grouped := _GROUPED.fullmatch(digits):
        digits = digits.replace(grouped[1], "")
    count = scale * _number(digits.replace(",", ".") if has_decimal_comma(digits) else digits)
    if _POINTED.fullmatch(text) or not _FEWEST <= count < 1e20:
        raise InputError(
            f"{record.place}: '{name}' holds {text[:40]!r}. Write a count such as 124000000, "
            f"1.24e8 or 124M, or give the unit in the header: '{name} (M)'."
        )
    return count


def _loss(record: Record, text: str) -> float:
    loss = _number(text.replace(",", "."))  # No loss is in the thousands.
    if not 1e-6 < loss < 1e6:
        raise InputError(
            f"{record.place}: 'loss' holds {text[:40]!r}. Write a number above 0, such as 2.731."
        )
    return loss


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
