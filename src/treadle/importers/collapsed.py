"""Reading YAML that has lost its line breaks or its indentation.

The format's list of keys says which sections could hold each key. Every reading that the list
allows is followed to the end, and the text is accepted only if exactly one is left.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from treadle.errors import RecipeError
from treadle.importers.rules import ANY_NAME, LIST_ITEM
from treadle.recipe.yaml_files import parse_yaml

_MOST_KEYS = 2000
_MOST_READINGS = 64
_WORD = re.compile(r"""(?:"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')(?!\S)|\S+""")
_KEY = re.compile(r"\w[\w./-]*:")
_CONSTANTS = {"": None, "~": None, "null": None, "true": True, "false": False}

Steps = tuple[str | int, ...]
"""The way from the top to a value: keys, and positions in lists."""


@dataclass
class _Entry:
    """A key with the words after it, or else a list item that holds no key."""

    key: str | None
    offset: int
    starts_item: bool = False
    words: list[str] = field(default_factory=list)
    items: list[list[str]] = field(default_factory=list)


@dataclass(frozen=True)
class _Reading:
    places: tuple[Steps, ...] = ()
    """Where each entry so far lies."""
    open: Steps = ()
    """The innermost section that the next key could join."""


def read_collapsed(text: str, keys: Iterable[str], origin: str) -> dict[str, Any]:
    """The only nesting of `text` that the dotted `keys` allow."""
    tree: dict[str, Any] = {}
    for key in keys:
        section = tree
        for name in key.split("."):
            section = section.setdefault(name, {})
    entries = _entries(text, origin)
    readings = [_Reading()]
    for entry in entries:
        readings = [longer for one in readings for longer in _extend(one, entry, tree)]
        if not readings:
            raise RecipeError(
                f"{origin} has lost its indentation, and no section that could be open there takes "
                f"the key {_where(text, entry.offset)}. Remove it, or paste the file with its "
                "lines and indentation."
            )
        if len(readings) > _MOST_READINGS:
            break
    if len(readings) > 1:
        raise _ambiguity(text, entries, readings, origin)
    return _build(entries, readings[0].places, origin)


def _entries(text: str, origin: str) -> list[_Entry]:
    has_lines = "\n" in text.strip()
    entries = [_Entry(None, 0)]
    brackets = comment_end = 0
    for match in _WORD.finditer(text):
        word, last = match[0], entries[-1]
        if match.start() < comment_end or (word == "---" and len(entries) == 1):
            continue
        if word.startswith("#"):
            if not has_lines:
                raise RecipeError(
                    f"{origin} has two readings: it has lost its line breaks, so nothing shows "
                    f"where the comment {_where(text, match.start())} ends. Remove the comments."
                )
            comment_end = text.find("\n", match.start()) % (len(text) + 1)
        elif not brackets and _KEY.fullmatch(word):
            starts_item = bool(last.items) and not last.items[-1]
            del last.items[len(last.items) - starts_item :]
            entries.append(_Entry(word[:-1], match.start(), starts_item))
        elif not brackets and word == "-":
            if last.words:
                entries.append(_Entry(None, match.start()))
            entries[-1].items.append([])
        else:
            words = last.items[-1] if last.items else last.words
            if word[0] not in "\"'" and (brackets or (not words and word[0] in "[{")):
                brackets += sum(map(word.count, "[{")) - sum(map(word.count, "]}"))
            words.append(word)
        if len(entries) > _MOST_KEYS:
            raise RecipeError(f"{origin} is over the limit of {_MOST_KEYS:,} keys for a paste.")
    return [entry for entry in entries if entry.key or entry.words or entry.items]


def _section(tree: dict[str, Any], steps: Steps) -> dict[str, Any]:
    for step in steps:
        tree = tree.get(LIST_ITEM if isinstance(step, int) else step, tree.get(ANY_NAME, {}))
    return tree


def _extend(reading: _Reading, entry: _Entry, tree: dict[str, Any]) -> Iterator[_Reading]:
    """One reading for each open section that could hold the entry."""
    known, free = [], []
    for depth in range(len(reading.open), -1, -1):
        steps = reading.open[:depth]
        section = _section(tree, steps)
        if entry.starts_item or entry.key is None:
            if LIST_ITEM not in section:
                continue
            steps, section = (*steps, len(reading.places)), section[LIST_ITEM]
        if entry.key is None:
            known += [steps] if entry.items else []
        elif entry.key in section:
            known.append((*steps, entry.key))
        elif ANY_NAME in section:
            free.append((*steps, entry.key))
    # A name of the user's own is taken to be none of the format's keys.
    for place in known or free:
        if place not in reading.places:
            is_open = not entry.words and (not entry.items or LIST_ITEM in _section(tree, place))
            yield _Reading((*reading.places, place), place if is_open else place[:-1])


def _ambiguity(text: str, entries: list[_Entry], all_: list[_Reading], origin: str) -> RecipeError:
    choices = (set(places) for places in zip(*(one.places for one in all_), strict=True))
    number, places = next((n, places) for n, places in enumerate(choices) if len(places) > 1)
    names = sorted(".".join(s for s in place if isinstance(s, str)) for place in places)
    return RecipeError(
        f"{origin} has two readings: it has lost its indentation, and the key "
        f"{_where(text, entries[number].offset)} could be {' or '.join(names)}. Move it, or paste "
        "the file with its lines and indentation."
    )


def _where(text: str, offset: int) -> str:
    line, column = text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset)
    return f"at line {line}, column {column} ({' '.join(text[offset : offset + 40].split())!r})"


def _build(entries: list[_Entry], places: tuple[Steps, ...], origin: str) -> dict[str, Any]:
    """Lists are mappings from a position until all their items are in."""
    top: dict[Any, Any] = {}
    for number, (entry, place) in enumerate(zip(entries, places, strict=True)):
        section = top
        for step in place[:-1]:
            section[step] = section.get(step) or {}
            section = section[step]
        items = {(number, n): _value(words, origin) for n, words in enumerate(entry.items)}
        if entry.key is None:
            section |= items
        else:
            section[entry.key] = items or _value(entry.words, origin)
    return {key: _with_lists(value) for key, value in top.items()}


def _with_lists(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    items = {key: _with_lists(item) for key, item in value.items()}
    return items if all(isinstance(key, str) for key in items) else list(items.values())


def _value(words: list[str], origin: str) -> Any:
    """Numbers stay text, which each key's rule reads as it reads a number in quotes."""
    text = " ".join(words)
    if text.startswith(("[", "{", '"', "'")):
        return parse_yaml(text, f"{origin}, in the value {text[:40]!r}")
    return _CONSTANTS.get(text.lower(), text)
