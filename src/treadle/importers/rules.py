"""What a format says about each of its keys.

A format is a table from dotted keys to rules. A rule also covers everything below its key.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from treadle.sections.fields import parse_count

ANY_NAME = "*"
"""In a dotted key: a name of the user's own."""
LIST_ITEM = "-"
"""In a dotted key: each item of a list."""
NEXT_TOKEN = "an imported file trains the cross-entropy of the next token, or TRL's DPO"
_LARGEST = 2**63

Kind = Callable[[Any], Any]
"""Reads a value, also from text, or raises a ValueError that says what it should be."""


def number(value: Any) -> float:
    try:
        result = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not abs(result) < _LARGEST:
        raise ValueError("a number")
    return result


def positive(value: Any) -> float:
    if (result := number(value)) < 1e-30:
        raise ValueError("a number above 0")
    return result


def whole(value: Any) -> int:
    try:
        result = parse_count(value)
    except ValueError:
        result = value
    if not number(result).is_integer():
        raise ValueError("a whole number")
    return result if isinstance(result, int) else int(number(result))


def count(value: Any) -> int:
    if (result := whole(value)) < 1:
        raise ValueError("a whole number above 0")
    return result


def flag(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("true or false")
    return word in ("true", "yes", "on", "1")


def text(value: Any) -> str:
    if isinstance(value, dict | list) or "\0" in str(value):
        raise ValueError("text")
    return str(value).strip(" \t").encode(errors="replace").decode()


def anything(value: Any) -> Any:
    return value


def section(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("a section of `key: value` lines")
    return {text(key): item for key, item in value.items()}


def each(kind: Kind) -> Kind:
    """A list of such values, or one alone."""
    return lambda value: [kind(item) for item in (value if isinstance(value, list) else [value])]


@dataclass(frozen=True)
class Rule:
    kind: Kind = anything
    default: Any = None
    """The source trainer's, which holds where the key is absent or null."""
    to: str | None = None
    """The treadle key that takes the value as it is."""
    only: tuple[Any, ...] | None = None
    """The values that treadle supports. Any other changes the result."""
    reason: str | None = None
    """With `only`: what treadle does. Otherwise: why the key has no effect if nothing reads it."""
    waivable: bool = True
    """False where another value means another objective."""


Rules = Mapping[str, Rule]


def read(kind: Kind, default: Any = None, unused: str | None = None) -> Rule:
    """A key that the format's code interprets."""
    return Rule(kind, default, reason=unused)


def copy(kind: Kind, to: str, default: Any = None) -> Rule:
    return Rule(kind, default, to=to)


def only(kind: Kind, *values: Any, reason: str, default: Any = None) -> Rule:
    """A key of which treadle supports just `values`, and null."""
    return Rule(kind, default, only=values, reason=reason)


def objective(kind: Kind, *values: Any, reason: str = NEXT_TOKEN) -> Rule:
    """Like `only`, for a key that decides what is minimised. No waiver covers it."""
    return Rule(kind, only=values, reason=reason, waivable=False)


def idle(reason: str, keys: str, prefix: str = "") -> dict[str, Rule]:
    """Keys, separated by spaces, that have no effect on the result."""
    return {prefix + key: Rule(reason=reason) for key in keys.split()}


def parts(keys: str, prefix: str = "") -> dict[str, Rule]:
    """Keys inside a value that is read as a whole. They guide the reading of a paste."""
    return {prefix + key: Rule() for key in keys.split()}


OUTPUT = "a run writes everything into the folder that --out names"
KERNELS = "it chooses among kernels that compute the same"
LOADER = "it only tunes the loader's speed"
LAYOUT = "it only lays the work out over devices, which treadle does from the devices at hand"
LOGS = "it changes only what is logged"
SAVING = "it changes only how checkpoints are stored"
ORDER = "it changes only the random order of the data, which treadle draws from `seed`"
SCORING = "it changes only how evaluations are run"
