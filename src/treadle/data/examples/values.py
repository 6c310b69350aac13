"""Text, lists and yes-or-no marks, as cells and JSON values spell them."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from treadle.data.examples.example import UnusableRow
from treadle.tables.cells import cell_text, typed_text
from treadle.tables.features import JsonObject
from treadle.tables.json_rows import is_too_deep

MAX_LITERAL_CHARACTERS = 1 << 18
_SPREADSHEET_ERROR = re.compile(r"#(N/A|REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!|SPILL!)")
_SURROGATE = re.compile("[\ud800-\udfff]")
# Before a single line, less space than this is more likely a slip than code.
_INDENTATION = re.compile(r"(?:\s*\n)?( {4,}|\t+)\S")
_SETTINGS = ("on", "off", "true", "false", "none", "auto", "enabled", "disabled")
_EFFORTS = ("minimal", "low", "medium", "high")
_TRUTHS = dict.fromkeys(("true", "yes", "1", "1.0", "correct", "desirable"), True)
_TRUTHS |= dict.fromkeys(("false", "no", "0", "0.0", "-1", "-1.0"), False)
_TRUTHS |= dict.fromkeys(("incorrect", "wrong", "undesirable"), False)


def is_blank(value: Any) -> bool:
    return not value if isinstance(value, list | dict) else not cell_text(value).strip()


def tidy_text(value: Any) -> str:
    text = typed_text(value)
    if _SPREADSHEET_ERROR.fullmatch(text):
        raise UnusableRow(f"a cell holds the spreadsheet error {text}")
    if isinstance(value, str) and _SURROGATE.search(value):
        raise UnusableRow("the text holds half of a Unicode surrogate pair")
    if text and "\n" not in text and (code := _INDENTATION.match(cell_text(value))):
        return code[1] + text
    return text


def exact_text(value: Any) -> str:
    """A value as text, with the space around it."""
    tidy_text(value)  # For its refusals.
    return cell_text(value)


def truth(value: Any) -> bool | None:
    """A value as yes or no, or None if it says neither."""
    return _TRUTHS.get(cell_text(value).strip().lower())


def is_setting(value: Any) -> bool:
    """Whether a `reasoning` only says how much to think, and is no thought."""
    return cell_text(value).strip().lower() in (*_SETTINGS, *_EFFORTS)


def structure(value: Any) -> Any:
    """Lists and objects as JSON values, also where a cell holds them as text."""
    if isinstance(value, str):
        value = parse_cell(value.strip())
    text = json.dumps(value, ensure_ascii=False, default=str)
    if _SURROGATE.search(text):
        raise UnusableRow("the text holds half of a Unicode surrogate pair")
    return json.loads(text)


def parse_cell(text: str) -> Any:
    """A list inside a cell: JSON, or Python's spelling as pandas writes it."""
    # Python's parser takes hundreds of bytes for each character.
    is_short = len(text) <= MAX_LITERAL_CHARACTERS
    for parse in (json.loads, ast.literal_eval) if is_short else (json.loads,):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if not is_too_deep(value := parse(text)):
                # Tuples and sets are no JSON values.
                return json.loads(json.dumps(value, default=str))
    return text


def without_nulls(value: Any) -> Any:
    """A value without the nulls that Arrow puts in for the keys of a column's other objects."""
    if isinstance(value, dict) and not isinstance(value, JsonObject):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value
