"""Tables for spreadsheets and for the terminal."""

import csv
import io
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich.cells import cell_len, set_cell_size

from treadle.ownership import output_file
from treadle.reports.page import as_text
from treadle.text.printable import printable

_FORMULA_STARTS = ("=", "+", "-", "@")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write UTF-8 CSV. Text that a spreadsheet would run as a formula gets an apostrophe."""
    table = io.StringIO()
    csv.writer(table).writerows(map(_cell, row) for row in (header, *rows))
    text = table.getvalue()
    # Without the mark, Excel garbles other letters. With it, a plain reader misnames a column.
    mark = "" if text.isascii() else "\ufeff"
    with output_file(path) as scratch:
        scratch.write_bytes((mark + text).encode(errors="replace"))


def _cell(value: object) -> object:
    if value is None or isinstance(value, int | float):
        return None if isinstance(value, float) and not math.isfinite(value) else value
    text = str(value)
    return f"'{text}" if _is_formula(text) else text


def undefused(cell: str) -> str:
    """A cell's text as it was before `write_csv`."""
    return cell[1:] if cell.startswith("'") and _is_formula(cell[1:]) else cell


def _is_formula(text: str) -> bool:
    return text.lstrip().startswith(_FORMULA_STARTS)


def text_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Aligned columns of plain text."""
    lines = [[printable(as_text(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(set_cell_size, line, widths)).rstrip() for line in lines)


def duration(seconds: float) -> str:
    """200 -> '3m20s'."""
    whole = round(seconds)
    for unit, size, part, part_size in (("d", 86400, "h", 3600), ("h", 3600, "m", 60)):
        if whole >= size:
            return f"{whole // size}{unit}{whole % size // part_size:02}{part}"
    return f"{whole // 60}m{whole % 60:02}s" if whole >= 60 else f"{whole}s"
