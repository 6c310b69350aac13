"""Reading and writing YAML 1.2, in which `3e-4` is a number and `no` is text."""

import codecs
import io
import json
import warnings
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import YAMLError

from treadle.errors import RecipeError

MAX_BYTES = 2 << 20
MAX_DEPTH = 32
MAX_VALUES = 200_000  # With aliases expanded.


def read_settings_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    """A settings file's text, in whichever encoding an editor saved it."""
    try:
        with path.open("rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise RecipeError(f"Cannot read {path}: {error.strerror}.") from error
    if len(raw) > max_bytes:
        raise RecipeError(f"{path} is over the {max_bytes >> 20} MiB limit for settings files.")
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16", errors="replace")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")


def read_yaml(path: Path) -> dict[str, Any]:
    """The mapping in a YAML or JSON file."""
    values = parse_yaml(read_settings_text(path), str(path))
    if not isinstance(values, dict):
        raise RecipeError(f"{path} must hold `key: value` lines. `treadle init` prints a recipe.")
    return values


def parse_yaml(text: str, origin: str) -> Any:
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON may be indented with tabs, which YAML forbids.
    try:
        with warnings.catch_warnings(action="ignore"):
            _check_limits(text, origin)
            return YAML(typ="safe", pure=True).load(text)
    except (YAMLError, ValueError, TypeError, KeyError, AssertionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
        hint = " Indent with spaces, not tabs." if "\\t" in problem else ""
        raise RecipeError(f"{origin}{place}: not valid YAML: {problem[:200]}.{hint}") from error


def _check_limits(text: str, origin: str) -> None:
    """Walk the parser's events, so that an oversized document is never built."""
    values = 0
    anchors: dict[str, tuple[int, int]] = {}  # Values and depth behind each anchor.
    opened: list[tuple[str | None, int]] = []
    deepest = 0
    for event in YAML(typ="safe", pure=True).parse(text):
        depth = len(opened)
        if isinstance(event, events.CollectionStartEvent):
            opened.append((event.anchor, values))
            anchors[event.anchor] = (MAX_VALUES + 1, 0)  # An alias inside it would never end.
            values += 1
        elif isinstance(event, events.CollectionEndEvent):
            anchor, values_before = opened.pop()
            anchors[anchor or ""] = (values - values_before, deepest - len(opened))
        elif isinstance(event, events.AliasEvent):
            size, inner_depth = anchors.get(event.anchor, (1, 0))
            values += size
            depth += inner_depth
        else:
            values += 1
        deepest = max(deepest, depth)
        if deepest > MAX_DEPTH or values > MAX_VALUES:
            raise RecipeError(
                f"{origin} is over the limit of {MAX_DEPTH} levels or {MAX_VALUES:,} values."
            )


def dump_yaml(values: Any) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.width = 4096
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.representer.ignore_aliases = lambda _: True
    text = io.StringIO()
    yaml.dump(json.loads(json.dumps(values)), text)  # JSON turns subclasses into plain types.
    return text.getvalue()
