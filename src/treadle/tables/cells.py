"""The names of columns, and the text of cells."""

import json
import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

TEXT_FIELDS = ("text", "content")


def column_key(name: str) -> str:
    """A column's name without what people vary: case, spaces, hyphens and a final colon."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip(" :").casefold())


def find_column(columns: Iterable[str], *names: str) -> str | None:
    """The column that the earliest of `names` means. An exact match comes first."""
    keys = {column: column_key(column) for column in columns}
    for name in names:
        wanted = column_key(name)
        if matches := [column for column, key in keys.items() if key == wanted]:
            return name if name in matches else matches[0]
    return None


def text_column(columns: Iterable[str], field: str | None) -> str | None:
    """The column that holds a document's text."""
    return find_column(columns, *([field] if field else TEXT_FIELDS))


def list_columns(columns: Iterable[str]) -> str:
    """The columns' names, for a message."""
    return ", ".join(repr(column[:60]) for column in list(columns)[:40])


def cell_text(value: Any) -> str:
    """Any value as text. A missing one is empty."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bytes):
        return value.decode("utf-8", "replace")
    if isinstance(value, bool | list | dict):
        value = json.dumps(value, ensure_ascii=False, default=str)
    text = str(value)
    if text.isascii():
        return text
    # JSON can spell half of a surrogate pair, which is no character.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def typed_text(value: Any) -> str:
    """A cell as its author meant it, whichever program and keyboard it came through."""
    text = unicodedata.normalize("NFC", cell_text(value)).strip("\0")
    return trim(text.replace("\r\n", "\n").replace("\N{NO-BREAK SPACE}", " "))


def trim(text: str) -> str:
    """Text without the space around it. Several lines of code keep their first indentation."""
    stripped = text.strip()
    if "\n" not in stripped:
        return stripped
    indentation = text[: len(text) - len(text.lstrip())].rpartition("\n")[2]
    return indentation + stripped if indentation.startswith(("  ", "\t")) else stripped
