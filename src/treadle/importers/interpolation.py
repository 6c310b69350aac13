"""OmegaConf's `${...}`, as far as it can be known from the file alone."""

import re
from collections.abc import Mapping
from typing import Any

_INNERMOST = re.compile(r"\$\{([^{}]*)\}")
_MOST_ROUNDS = 32
_LONGEST = 4096


def interpolate(value: Any, values: Mapping[str, Any]) -> Any:
    """Resolve references to the dotted keys of `values`. `${oc.env:NAME}` becomes `$NAME`."""
    if isinstance(value, list):
        return [interpolate(item, values) for item in value]
    if isinstance(value, dict):
        return {key: interpolate(item, values) for key, item in value.items()}
    for _ in range(_MOST_ROUNDS):
        if not isinstance(value, str) or "${" not in value:
            return value
        if len(value) > _LONGEST or not (match := _INNERMOST.search(value)):
            break
        found = _look_up(match[1].strip(), values)
        value = found if match[0] == value else value.replace(match[0], str(found)[:_LONGEST], 1)
    raise ValueError("written out: its ${...} is open, circular or too long")


def _look_up(expression: str, values: Mapping[str, Any]) -> Any:
    resolver, _, arguments = expression.partition(":")
    first, has_second, second = arguments.partition(",")
    if resolver == "oc.env":
        return second if has_second else f"${first}"
    if resolver in ("path.glob", "path.choose", "path.last_checkpoint"):  # OLMo's own.
        return arguments.split(",") if resolver == "path.glob" and has_second else first
    if expression not in values:
        raise ValueError(f"written out: the file has no {expression[:40]}")
    return values[expression]
