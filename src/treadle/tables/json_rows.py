"""The objects in a JSON or JSON Lines file, whichever of the two it really is."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from treadle.errors import InputError
from treadle.tables.cells import list_columns
from treadle.tables.formats import own_suffix
from treadle.tables.headers import HeaderTest
from treadle.tables.remarks import remark
from treadle.tables.text_files import open_text

MAX_CHARACTERS = 1 << 26
"""Of one object. An array is read item by item, and so may have any size."""
MAX_DEPTH = 64
_CHUNK = 1 << 20
_NOT_DATA = ("//", "#", "```")
_LINES_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines")
_LIST_KEYS = ("data", "rows", "records", "items", "examples", "questions", "train")
_BETWEEN_ITEMS = re.compile(r"[\s,]*")
_DECODER = json.JSONDecoder(strict=False)


class Ambiguous(dict[str, Any]):
    """An object that gives some keys several values. It holds the last of each."""

    repeated: list[str]


def repeated_keys(value: Any) -> Iterator[str]:
    """The keys that are given twice, at any depth."""
    if isinstance(value, Ambiguous):
        yield from value.repeated
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from repeated_keys(item)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs) and (keys := [key for key, item in pairs if item != value[key]]):
        value = Ambiguous(value)
        value.repeated = keys
    return value


def read_json_rows(
    path: Path,
    is_header: HeaderTest | None = None,
    encoding: str | None = None,
    *,
    notes_repeats: bool = False,
) -> Iterator[tuple[str, int, dict[str, Any]]]:
    """Each object, after its place: ("line", 7) in JSON Lines and ("item", 7) in an array.

    `notes_repeats` makes objects `Ambiguous` where they are, at a cost that corpora are spared.
    """
    decoder = json.JSONDecoder(strict=False, object_pairs_hook=_object if notes_repeats else None)
    with open_text(path, encoding) as file:
        unit, values = _values(path, file, is_header, decoder)
        for number, value in values:
            if is_too_deep(value):
                raise _too_deep(f"{path}, {unit} {number}")
            if not isinstance(value, dict):
                raise InputError(
                    f"{path}, {unit} {number}: expected an object with named fields, such as "
                    f'{{"text": "..."}}, not {str(value)[:40]!r}.'
                )
            yield unit, number, value


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        holders = [one for one in level if isinstance(one, dict | list)]
        if not holders:
            return False
        level = [x for one in holders for x in (one.values() if isinstance(one, dict) else one)]
    return True


def _values(
    path: Path, file: TextIO, is_header: HeaderTest | None, decoder: json.JSONDecoder
) -> tuple[str, Iterator[tuple[int, Any]]]:
    lines = _data_lines(file)
    number, first = next(lines, (0, ""))
    if not first:
        return "line", iter(())
    if first.startswith("["):
        return "item", enumerate(_array_items(path, first, number, file, decoder), 1)
    if len(first) > MAX_CHARACTERS or _is_one_object(first):
        whole, second = _parse(path, first, number, decoder), list(islice(lines, 1))
        if not second and (rows := _rows_of_columns(whole, is_header)):
            _refuse_repeats(path, whole, *whole.values())
            return "item", enumerate(rows, 1)
        if second or own_suffix(path) in _LINES_SUFFIXES or not _wrapped_list(whole, is_header):
            rest = ((n, _parse(path, line, n, decoder)) for n, line in chain(second, lines))
            return "line", chain([(number, whole)], rest)
    else:
        whole = _parse(path, first + file.read(MAX_CHARACTERS), number, decoder)
    if rows := _rows_of_columns(whole, is_header):
        _refuse_repeats(path, whole, *whole.values())
    elif rows := _wrapped_list(whole, is_header):
        _refuse_repeats(path, whole)
        if others := list_columns(key for key, value in whole.items() if value is not rows):
            remark(f"Not read in {path} (beside the list of rows): {others}.")
    return "item", enumerate(rows or [whole], 1)


def _refuse_repeats(path: Path, *holders: Any) -> None:
    """Refuse a repeated key in an object that holds rows, since it hides some of them."""
    for holder in holders:
        if isinstance(holder, Ambiguous):
            raise InputError(
                f"{path}: the key {holder.repeated[0][:60]!r} has several values. Keep one, or "
                "write one row on each line."
            )


def _data_lines(file: TextIO) -> Iterator[tuple[int, str]]:
    """A line that is over the limit is cut there, and comes as it is."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_CHARACTERS + 1), ""), 1):
        text = line if len(line) > MAX_CHARACTERS else line.removeprefix("\ufeff").lstrip()
        if text and not text.startswith(_NOT_DATA):
            yield number, text


def _is_one_object(line: str) -> bool:
    try:
        value = _DECODER.decode(line.rstrip().rstrip(","))
    except (ValueError, RecursionError):
        return False
    return isinstance(value, dict)


def _array_items(
    path: Path, text: str, line: int, file: TextIO, decoder: json.JSONDecoder
) -> Iterator[Any]:
    """`text` opens the array on `line`, and `file` holds the rest."""
    at = 1
    while True:
        if gap := _BETWEEN_ITEMS.match(text, at):
            at = gap.end()
        if text.startswith("]", at):
            break
        try:
            value, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            ran_out = error.msg.startswith("Unterminated") or error.pos > len(text) - 16
            held = len(text) - at
            if ran_out and held > MAX_CHARACTERS:
                raise _too_large(path, line + text.count("\n", 0, at)) from None
            more = file.read(min(max(held, _CHUNK), MAX_CHARACTERS + 1 - held)) if ran_out else ""
            if not more:
                raise _invalid(path, line, error) from error
            line, text, at = line + text.count("\n", 0, at), text[at:] + more, 0
        except (ValueError, RecursionError) as error:
            raise _too_deep(f"{path}, line {line + text.count(chr(10), 0, at)}") from error
        else:
            yield value
    if (text[at + 1 :] + file.read(_CHUNK)).strip().removesuffix("```"):
        raise _invalid(path, line, json.JSONDecodeError("More follows the array", text, at))


def _wrapped_list(value: Any, is_header: HeaderTest | None) -> list[Any] | None:
    """The rows of a file of the form {"version": 1, "data": [{...}, ...]}."""
    if not isinstance(value, dict) or len(value) > 1 + sum(map(_is_metadata, value.values())):
        return None
    if "text" in value or (is_header and is_header(list(value))):  # It is a row itself.
        return None
    for key in _LIST_KEYS:
        rows = value.get(key)
        if isinstance(rows, list) and rows and isinstance(rows[0], dict):
            return rows
    return None


def _rows_of_columns(value: Any, is_header: HeaderTest | None) -> list[Any] | None:
    """The rows of {"text": [...]}, or of pandas' default, {"text": {"0": ..., "1": ...}}."""
    if not (isinstance(value, dict) and is_header and is_header(list(value))):
        return None
    columns = list(value.values())
    if all(isinstance(c, dict) and c.keys() == columns[0].keys() for c in columns):
        if not all(key.isdigit() for key in columns[0]):
            return None
        columns = [[column[key] for key in columns[0]] for column in columns]
    elif not all(isinstance(c, list) and len(c) == len(columns[0]) for c in columns):
        return None
    elif any(_is_message(item) for column in columns for item in column[:1]):
        return None  # It is a row itself.
    return [dict(zip(value, cells, strict=True)) for cells in zip(*columns, strict=True)]


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and any(key.lower() in ("role", "from") for key in value)


def _is_metadata(value: Any) -> bool:
    return not isinstance(value, list) and not (isinstance(value, str) and len(value) > 200)


def _parse(path: Path, text: str, line: int, decoder: json.JSONDecoder) -> Any:
    if len(text) > MAX_CHARACTERS:
        raise _too_large(path, line)
    try:
        return decoder.decode(text.rstrip().removesuffix("```").rstrip(","))
    except json.JSONDecodeError as error:
        raise _invalid(path, line, error) from error
    except (ValueError, RecursionError) as error:
        raise _too_deep(f"{path}, line {line}") from error


def _invalid(path: Path, first_line: int, error: json.JSONDecodeError) -> InputError:
    near = error.doc[max(0, error.pos - 20) : error.pos + 20]
    return InputError(
        f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg}, at {near!r}). "
        "Look for a comment, a comma too many or a missing quote. A file holds one array, or one "
        "object on each line."
    )


def _too_large(path: Path, line: int) -> InputError:
    return InputError(
        f"{path}, line {line}: this JSON value is over the limit of {MAX_CHARACTERS:,} characters. "
        "Write one object on each line, and so long a text as a file of its own."
    )


def _too_deep(place: str) -> InputError:
    return InputError(
        f"{place}: the JSON is nested too deeply (the limit is {MAX_DEPTH} levels), or holds a "
        "number of thousands of digits. Remove that field."
    )
