"""The cells of an xlsx file, as the spreadsheet shows them."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import lru_cache
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from treadle.errors import InputError
from treadle.extras import require
from treadle.files import file_sha256
from treadle.tables.cells import trim

MAX_UNPACKED_BYTES = 1 << 30
MAX_ROWS, MAX_COLUMNS, MAX_CELLS = 1 << 20, 1 << 14, 1 << 24
_NUMBER_FORMAT = re.compile(
    r"(?P<grouped>#,##)?(?P<whole>0+)(?:\.(?P<decimals>0+))?(?P<percent>%)?"
)


@dataclass(frozen=True)
class Sheet:
    rows: list[list[str]]
    """From row 1 on, without the blank cells at their ends. Hidden cells are blank."""
    is_visible: bool
    hidden_rows: list[int]
    hidden_columns: list[str]
    """Like the hidden rows, only those that hold something."""
    uncomputed: list[str]
    """Cells with a formula whose result is not in the file."""


def read_sheets(path: Path) -> dict[str, Sheet]:
    require("openpyxl", extra="xlsx", purpose=f"Reading {path.name}")
    try:
        return _sheets(path, file_sha256(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error


@lru_cache(1)  # Parsing is slow, and one command opens its file several times.
def _sheets(path: Path, _checksum: str) -> dict[str, Sheet]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise InputError(
                    f"{path} unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 20:,} MiB. "
                    "Save it as CSV."
                )
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About styles and extensions that are not read.
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
            return {sheet.title: _as_seen(path, sheet) for sheet in workbook.worksheets}
    except InputError:
        raise
    except Exception as error:  # A damaged workbook fails with any parser's error.
        raise InputError(
            f"{path} is not a readable xlsx workbook ({error}). "
            "Save it again as xlsx or CSV, without a password."
        ) from error


def _as_seen(path: Path, sheet: Any) -> Sheet:
    from openpyxl.utils import get_column_letter

    rows = list(_rows(path, sheet))
    hidden_rows, hidden_columns, merged, uncomputed = _layout(sheet)
    filled, in_use = 0, [any(row) for row in rows]
    for left, top, _, bottom in merged:
        # A merged cell stands beside each of its rows. Across columns it counts once, as a title.
        text = "".join(rows[top - 1][left - 1 : left]) if top <= len(rows) else ""
        if not text:
            continue
        for row, is_used in zip(rows[top:bottom], in_use[top:bottom], strict=True):
            if (filled := filled + left) > MAX_CELLS:
                raise InputError(f"{path}: '{sheet.title}' has too many merged cells. Save as CSV.")
            if is_used:
                row += [""] * (left - len(row))
                row[left - 1] = text
    lost_rows, lost_columns = [], set[int]()
    for number, row in enumerate(rows, 1):
        if number in hidden_rows and any(row):
            lost_rows.append(number)
            row.clear()
        for column in (at for at, text in enumerate(row, 1) if text and at in hidden_columns):
            lost_columns.add(column)
            row[column - 1] = ""
    letters = [get_column_letter(column) for column in sorted(lost_columns)]
    return Sheet(rows, sheet.sheet_state == "visible", lost_rows, letters, uncomputed)


def _layout(sheet: Any) -> tuple[set[int], set[int], list[tuple[int, int, int, int]], list[str]]:
    """What openpyxl's streaming skips: hidden rows and columns, merges and bare formulas."""
    from openpyxl.utils import range_boundaries

    rows, columns, merged, uncomputed, number = set(), set[int](), [], [], 0
    with sheet._get_source() as source:
        for _, element in ElementTree.iterparse(source):
            tag, is_hidden = element.tag.rpartition("}")[2], element.get("hidden") in ("1", "true")
            if tag == "row":
                number = int(element.get("r", number + 1))
                if is_hidden:
                    rows.add(number)
                element.clear()
            elif tag == "col" and is_hidden:
                last = min(int(element.attrib["max"]), MAX_COLUMNS)
                columns.update(range(max(int(element.attrib["min"]), 1), last + 1))
            elif tag == "c" and element.get("t") != "str" and element.find("{*}f") is not None:
                if not element.findtext("{*}v"):
                    uncomputed.append(element.get("r", "?"))
            elif tag == "mergeCell":
                merged.append(range_boundaries(element.attrib["ref"]))
    return rows, columns, merged, uncomputed


def _rows(path: Path, sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # Some programs state a wrong size, which would hide rows.
    cells = 0
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells += len(row)
        if number > MAX_ROWS or cells > MAX_CELLS:
            raise InputError(
                f"{path}: the sheet '{sheet.title}' is over the limit of {MAX_ROWS:,} rows or "
                f"{MAX_CELLS:,} cells, blank ones included. Copy the table to a new workbook, or "
                "save it as CSV."
            )
        texts = [
            "" if c.value is None else trim(_shown(c.value, c.number_format or "")) for c in row
        ]
        while texts and not texts[-1]:
            texts.pop()
        yield texts


def _shown(value: Any, number_format: str) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, int | float):
        return _shown_number(Decimal(f"{value:.15g}"), number_format)
    # Excel stores the carriage return of a pasted line break as an escape.
    return str(value).replace("_x000D_", "").replace("\r\n", "\n")


def _shown_number(number: Decimal, number_format: str) -> str:
    """7 in the format 000 is 007, and 0.5 in 0% is 50%. Other formats give the plain number."""
    parts = _NUMBER_FORMAT.fullmatch(number_format)
    if parts is None:
        return f"{number:f}"
    places, percent = len(parts["decimals"] or ""), parts["percent"] or ""
    scaled = abs(number) * (100 if percent else 1)
    rounded = scaled.quantize(Decimal(1).scaleb(-places), ROUND_HALF_UP, Context(prec=999))
    whole, point, decimals = format(rounded, ",f" if parts["grouped"] else "f").partition(".")
    sign = "-" if number < 0 else ""
    return f"{sign}{whole.zfill(len(parts['whole']))}{point}{decimals}{percent}"
