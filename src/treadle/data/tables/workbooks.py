"""The cells of an xlsx file, as the spreadsheet shows them."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import lru_cache
from pathlib import Path
from typing import Any

from treadle.data.tables.cells import trim
from treadle.errors import InputError
from treadle.extras import require
from treadle.files import file_sha256

MAX_UNPACKED_BYTES = 1 << 30
MAX_ROWS, MAX_CELLS = 1 << 20, 1 << 24
_NUMBER_FORMAT = re.compile(
    r"(?P<grouped>#,##)?(?P<whole>0+)(?:\.(?P<decimals>0+))?(?P<percent>%)?"
)


def read_sheets(path: Path) -> dict[str, list[list[str]]]:
    """The rows of each visible sheet, from row 1 on, without the blank cells at their ends."""
    require("openpyxl", extra="xlsx", purpose=f"Reading {path.name}")
    try:
        return _sheets(path, file_sha256(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error


@lru_cache(1)  # Parsing is slow, and one command opens its file several times.
def _sheets(path: Path, _checksum: str) -> dict[str, list[list[str]]]:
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
            visible = (sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible")
            return {sheet.title: list(_rows(path, sheet)) for sheet in visible}
    except InputError:
        raise
    except Exception as error:  # A damaged workbook fails with any parser's error.
        raise InputError(
            f"{path} is not a readable xlsx workbook ({error}). "
            "Save it again as xlsx or CSV, without a password."
        ) from error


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
