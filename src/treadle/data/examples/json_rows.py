"""The objects in a JSON or JSON Lines file, whichever of the two it really is."""

import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from treadle.data.examples.encodings import open_text
from treadle.errors import InputError
from treadle.files import MAX_JSON_BYTES

_NOT_DATA = ("//", "#", "```")
_LIST_KEYS = ("data", "rows", "records", "items", "examples", "questions", "train")


def read_json_rows(path: Path) -> Iterator[tuple[str, int, dict[str, Any]]]:
    """Each object, after its place: ("line", 7) in JSON Lines and ("item", 7) in an array."""
    with open_text(path) as file:
        lines = _data_lines(path, file)
        first = next(lines, None)
        if first is None:
            return
        values: Iterator[tuple[int, Any]]
        if _is_one_object(first[1]):
            unit = "line"
            values = ((n, _parse(path, line.rstrip(","), n)) for n, line in chain([first], lines))
        else:
            unit = "item"
            values = _items(path, first, file)
        for number, value in values:
            if not isinstance(value, dict):
                raise InputError(
                    f"{path}, {unit} {number}: expected an object with named fields, "
                    f"not {str(value)[:40]!r}."
                )
            yield unit, number, value


def _data_lines(path: Path, file: TextIO) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: _within_limit(path, file.readline), ""), 1):
        text = line.strip().removeprefix("\ufeff")
        if text and not text.startswith(_NOT_DATA):
            yield number, text


def _within_limit(path: Path, read: Any) -> str:
    text: str = read(MAX_JSON_BYTES + 1)
    if len(text) > MAX_JSON_BYTES:
        raise InputError(
            f"{path} holds one JSON value of more than {MAX_JSON_BYTES >> 20} MiB. "
            "Write it as JSON Lines, one object a line."
        )
    return text


def _is_one_object(line: str) -> bool:
    try:
        value = json.loads(line.rstrip(","), strict=False)
    except (ValueError, RecursionError):
        return False
    return isinstance(value, dict) and _wrapped_list(value) is None


def _items(path: Path, first: tuple[int, str], file: TextIO) -> Iterator[tuple[int, Any]]:
    text = f"{first[1]}\n{_within_limit(path, file.read)}".rstrip().removesuffix("```")
    value = _parse(path, text, first[0])
    yield from enumerate(value if isinstance(value, list) else _wrapped_list(value) or [value], 1)


def _wrapped_list(value: Any) -> list[Any] | None:
    """The rows of a file of the form {"version": 1, "data": [{...}, ...]}."""
    if not isinstance(value, dict) or len(value) > 1 + sum(map(_is_metadata, value.values())):
        return None
    for key in _LIST_KEYS:
        rows = value.get(key)
        if isinstance(rows, list) and rows and isinstance(rows[0], dict):
            return rows
    return None


def _is_metadata(value: Any) -> bool:
    return not isinstance(value, list) and not (isinstance(value, str) and len(value) > 200)


def _parse(path: Path, text: str, first_line: int) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg}, at "
            f"{text[max(0, error.pos - 20) : error.pos + 20]!r}). Look for a comment, a comma "
            "too many or a missing quote. A file holds one array, or one object on each line."
        ) from error
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path}, line {first_line}: the JSON is nested too deeply or holds a huge number."
        ) from error
