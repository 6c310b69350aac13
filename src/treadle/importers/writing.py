"""Writing settings as a short, commented YAML file."""

import json
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from treadle.importers.translation import Note
from treadle.recipe.schema import is_under

WIDTH = 100
# A reader looks for these, so they are written even where they are treadle's defaults.
_ALWAYS = (
    *("seed", "optimizer", "gossip", "data.seq_len", "train.batch_size", "schedule.name"),
    *("float8.recipe", "quantize.levels", "lora.rank", "checkpoint.every", "model.init.name"),
)
_LARGE_COUNTS = ("budget", "limit", "steps", "tokens")
_PLAIN = re.compile(r"(?:[^\W\d]|/|\./)[\w./*@+-]*")
_RESERVED = ("true", "false", "null", "yes", "no", "on", "off", "y", "n")


def stated(value: Any, noted: Sequence[str], key: str = "") -> Any:
    """A section as plain values, less the defaults that are neither `noted` nor looked for."""
    if isinstance(value, list):
        return [stated(item, noted, key) for item in value]
    if isinstance(value, dict):
        return {name: stated(item, noted, f"{key}{name}.") for name, item in value.items()}
    if not isinstance(value, BaseModel):
        return value
    values = {}
    for attribute, field in type(value).model_fields.items():
        name, item = field.alias or attribute, getattr(value, attribute)
        if attribute not in value.model_fields_set:
            continue
        inner = stated(item, noted, f"{key}{name}.")
        is_default = inner == {} if field.default_factory else item == field.default
        if not is_default or (inner not in (None, {}) and is_under(key + name, [*_ALWAYS, *noted])):
            values[name] = inner
    # Sources and tasks have a short form.
    return next(iter(values.values())) if _has_short_form(key, values) else values


def _has_short_form(key: str, values: Mapping[str, Any]) -> bool:
    short = {"path": key.startswith("data."), "name": key.endswith(("task.", "tasks."))}
    return len(values) == 1 and short.get(next(iter(values)), False)


def render(
    values: Mapping[str, Any], heading: Sequence[str], notes: Sequence[Note], folder: Path
) -> str:
    """Each note stands above its key. Paths inside `folder` become relative to it."""
    lines = [line for text in heading for line in _comment(text, "")]
    comments = {one.key: one.text for one in notes if one.key}
    lines += _block(_relative(values, folder), comments, "", "")
    return "\n".join(lines) + "\n"


def _relative(value: Any, folder: Path) -> Any:
    if isinstance(value, dict):
        return {key: _relative(item, folder) for key, item in value.items()}
    if isinstance(value, list):
        return [_relative(item, folder) for item in value]
    inside = isinstance(value, str) and value.startswith(f"{folder}/")
    return f"./{value.removeprefix(f'{folder}/')}" if inside else value


def _comment(text: str, indent: str) -> list[str]:
    printable = "".join(letter if letter.isprintable() else " " for letter in text)
    start = f"{indent}# "
    return textwrap.wrap(
        printable, WIDTH, initial_indent=start, subsequent_indent=start, break_on_hyphens=False
    )


def _block(
    values: Mapping[str, Any], comments: Mapping[str, str], prefix: str, indent: str
) -> Iterator[str]:
    for name, value in values.items():
        key, start = f"{prefix}{name}", f"{indent}{_flow(name)}:"
        inner = "" if key == "recipe" else f"{key}."  # Notes name a recipe's keys alone.
        short_form = "" if isinstance(value, dict) else comments.get(f"{key}.path", "")
        yield from _comment(comments.get(key, short_form), indent)
        line = f"{start} {_flow(value, is_count=name in _LARGE_COUNTS)}"
        has_notes = any(noted.startswith(inner) for noted in comments)
        if isinstance(value, dict) and value and (has_notes or len(line) > WIDTH):
            yield start
            yield from _block(value, comments, inner, f"{indent}  ")
        elif isinstance(value, list) and len(line) > WIDTH:
            yield start
            yield from (f"{indent}  - {_flow(item)}" for item in value)
        else:
            yield line
    for key, text in comments.items():  # Notes on keys that are left at their defaults.
        section, _, name = key.rpartition(".")
        if prefix and f"{section}." == prefix and name not in values:
            yield from _comment(f"{name}: {text}", indent)


def _flow(value: Any, *, is_count: bool = False) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_flow(k)}: {_flow(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    if isinstance(value, str):
        if _PLAIN.fullmatch(value) and value.lower() not in _RESERVED:
            return value
        return json.dumps(value, ensure_ascii=not value.isprintable())
    for suffix, size in (("T", 10**12), ("B", 10**9), ("M", 10**6)):
        if is_count and isinstance(value, int) and value > 0 and value % size == 0:
            return f"{value // size}{suffix}"
    if isinstance(value, float):
        if value.is_integer() and abs(value) < 1e15:
            return str(int(value))
        if (
            abs(value) < 1e-3
            and float(short := re.sub(r"\.?0*e(-)0?", r"e\1", f"{value:e}")) == value
        ):
            return short
    return json.dumps(value)
