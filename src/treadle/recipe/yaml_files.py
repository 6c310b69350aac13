"""Reading and writing YAML 1.2, in which `3e-4` is a number and `no` is text."""

import io
import json
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import YAMLError

from treadle.decoding import guess_encoding
from treadle.errors import RecipeError

MAX_BYTES = 2 << 20
MAX_DEPTH = 32
MAX_VALUES = 50_000  # With aliases expanded.
_CHARACTERS_OF_A_VALUE = 256  # Longer text counts as several.


def read_settings_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    """A settings file's text, in whichever encoding an editor saved it."""
    try:
        with path.open("rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise RecipeError(f"Cannot read {path}: {error.strerror}.") from error
    if len(raw) > max_bytes:
        raise RecipeError(
            f"{path} is over the {max_bytes >> 20} MiB limit for settings files. If it is data, "
            "name it in a recipe's data.sources."
        )
    return raw.decode(guess_encoding(raw) or "utf-8", "replace").removeprefix("\ufeff")


def read_yaml(path: Path) -> dict[str, Any]:
    """The mapping in a YAML or JSON file."""
    return as_mapping(parse_yaml(read_settings_text(path), str(path)), path)


def as_mapping(values: Any, path: Path) -> dict[str, Any]:
    if not isinstance(values, dict):
        raise RecipeError(f"{path} must hold `key: value` lines. `treadle init` prints a recipe.")
    return values


def parse_yaml(text: str, origin: str) -> Any:
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON may be indented with tabs, which YAML forbids.
    try:
        with warnings.catch_warnings(action="ignore"):
            _check_limits(text, origin)
            yaml = YAML(typ="safe", pure=True)
            yaml.Constructor = _Constructor
            return yaml.load(text)
    except (YAMLError, ValueError, TypeError, KeyError, AssertionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
        hint = " Indent with spaces, not tabs." if "\\t" in problem else ""
        hint += " Remove the ``` lines around it." if "'`'" in problem else ""
        raise RecipeError(f"{origin}{place}: not valid YAML: {problem[:200]}.{hint}") from error


@dataclass
class _Extent:
    """What lies in a collection or behind an anchor, with aliases expanded."""

    values: int = 1
    depth: int = 0


def _check_limits(text: str, origin: str) -> None:
    """Walk the parser's events, so that an oversized document is never built."""
    values = 0
    anchors: dict[str | None, _Extent] = {}
    opened: list[tuple[str | None, _Extent]] = [(None, _Extent())]
    for event in YAML(typ="safe", pure=True).parse(text):
        if isinstance(event, events.CollectionStartEvent):
            opened.append((event.anchor, _Extent(depth=1)))
            anchors[event.anchor] = _Extent(MAX_VALUES + 1)  # An alias inside it would never end.
            extent, values = _Extent(0), values + 1
        elif isinstance(event, events.CollectionEndEvent):
            anchor, extent = opened.pop()
            anchors[anchor] = extent
        elif isinstance(event, events.AliasEvent):
            extent = anchors.get(event.anchor, _Extent())
            values += extent.values
        elif isinstance(event, events.ScalarEvent):
            extent = anchors[event.anchor] = _Extent(1 + len(event.value) // _CHARACTERS_OF_A_VALUE)
            values += extent.values
        else:
            continue
        holder = opened[-1][1]
        holder.values += extent.values
        holder.depth = max(holder.depth, extent.depth + 1)
        if len(opened) - 1 + extent.depth > MAX_DEPTH or values > MAX_VALUES:
            raise RecipeError(
                f"{origin}, line {event.start_mark.line + 1}: over the limit of {MAX_DEPTH} levels "
                f"or {MAX_VALUES:,} values. Name a folder or a glob instead of a long list."
            )


class _Constructor(SafeConstructor):
    """YAML 1.2 has no dates: a folder may be called 2024-01-02."""


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def dump_yaml(values: Any) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.width = 4096
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.representer.ignore_aliases = lambda _: True
    text = io.StringIO()
    yaml.dump(json.loads(json.dumps(values)), text)  # JSON turns subclasses into plain types.
    return text.getvalue()
