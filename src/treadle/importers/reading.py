"""From a file, clean or pasted, to its values and its format."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from treadle.errors import RecipeError
from treadle.importers.collapsed import read_collapsed
from treadle.importers.pasted import unwrap
from treadle.importers.translation import ConfigFormat
from treadle.importers.unread import refuse_unread_trainer
from treadle.recipe import yaml_files

MAX_BYTES = 32 << 20
"""For JSON. YAML is slow to parse, and has the limit of a recipe."""
MAX_VALUES = 500_000
_FEWEST_KNOWN_KEYS = 3


def read_file(path: Path, formats: Sequence[ConfigFormat]) -> tuple[Any, ConfigFormat | None]:
    return read_text(yaml_files.read_settings_text(path, MAX_BYTES), str(path), formats)


def read_text(
    text: str, origin: str, formats: Sequence[ConfigFormat]
) -> tuple[Any, ConfigFormat | None]:
    """A file's values and its format: None if it is no other trainer's, as a recipe is not."""
    if text.count("\n") + text.count(",") > 2 * MAX_VALUES:
        raise _over_the_limit(origin)
    try:
        text = unwrap(text)
    except ValueError as error:
        raise RecipeError(f"{origin}: {error}.") from None
    refuse_unread_trainer(text, origin)
    if text.lstrip().startswith(("{", "[")):
        values = _parse_json(text, origin)
        return values, _recognise(values, formats)
    try:
        values = _parse_yaml(text, origin)
    except RecipeError:
        if (found := _format_of_paste(text, formats)) is None:
            raise
    else:
        if (found := _recognise(values, formats)) or not (found := _format_of_paste(text, formats)):
            return values, found
    return read_collapsed(text, found.rules or (), origin), found


def _recognise(values: Any, formats: Sequence[ConfigFormat]) -> ConfigFormat | None:
    return next((one for one in formats if one.recognises(values)), None)


def _format_of_paste(text: str, formats: Sequence[ConfigFormat]) -> ConfigFormat | None:
    """For text without indentation: the format that knows most of its keys, if any does."""
    if len(text) > yaml_files.MAX_BYTES or re.search(r"\n[ \t]+[^\s#]", text.strip()):
        return None
    keys = {word[:-1] for word in text.split() if word.endswith(":")}

    def known(one: ConfigFormat) -> int:
        return len(keys & {name for key in one.rules or () for name in key.split(".")})

    best = max(formats, key=known)
    is_own = {"width", "layers", "from"} & keys
    return best if known(best) >= max(_FEWEST_KNOWN_KEYS, 0.7 * len(keys)) and not is_own else None


def _parse_yaml(text: str, origin: str) -> Any:
    if len(text) > yaml_files.MAX_BYTES:
        raise RecipeError(f"{origin} is over the {yaml_files.MAX_BYTES >> 20} MiB limit for YAML.")
    return yaml_files.parse_yaml(text, origin)


def _parse_json(text: str, origin: str) -> Any:
    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(values := dict(pairs)) < len(pairs):
            key = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise RecipeError(f"{origin} has two readings: {key[:60]!r} is given twice. Keep one.")
        return values

    try:
        values = json.loads(text, object_pairs_hook=mapping)
    except RecursionError:
        raise _over_the_limit(origin) from None
    except ValueError as error:
        try:  # YAML takes the trailing commas, single quotes and bare keys that JSON forbids.
            return _parse_yaml(text, origin)
        except RecipeError:
            raise RecipeError(f"{origin}: not valid JSON: {str(error)[:200]}.") from None
    level, total = [values], 0
    for _ in range(yaml_files.MAX_DEPTH + 1):
        holders = (one.values() if isinstance(one, dict) else one for one in level)
        items = [item for holder in holders for item in holder]
        level = [item for item in items if isinstance(item, dict | list)]
        total += len(items)
    if level or total > MAX_VALUES:
        raise _over_the_limit(origin)
    return values


def _over_the_limit(origin: str) -> RecipeError:
    return RecipeError(
        f"{origin} is over the limit of {yaml_files.MAX_DEPTH} levels or {MAX_VALUES:,} values."
    )
