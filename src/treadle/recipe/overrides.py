"""Dotted keys: `train.steps=100`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, cast

from treadle.errors import RecipeError
from treadle.recipe.training import LENGTH_KEYS, MUON_KEYS
from treadle.recipe.yaml_files import MAX_DEPTH, parse_yaml
from treadle.sections.fields import OverrideText

Overrides = Sequence[str] | Mapping[str, Any]

# Setting one key of a group replaces whichever of them the file has.
_ALTERNATIVES = (
    LENGTH_KEYS,
    ("warmup_steps", "warmup_fraction"),
    ("validation", "validation_sets", "validation_fraction"),
    ("path", "hub"),
    ("from", "from_step"),
)
# The keys inside these are the user's own names.
_NAMED = (["data", "sources"], ["data", "validation_sets"], ["data", "withhold"])
# Naming another place drops what the file says about the old one.
_DEPENDENTS = {
    "from": ("revision", "init"),
    "tokenizer": ("tokenizer_revision",),
    "path": ("config", "split", "revision"),
    "hub": ("revision",),
}


def parse_overrides(overrides: Overrides) -> dict[str, Any]:
    """`KEY=VALUE` texts as a mapping. Values are YAML."""
    if isinstance(overrides, Mapping):
        return dict(overrides)
    parsed = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key.strip():
            raise RecipeError(f"'{override}' is not an override. Write KEY=VALUE: train.steps=100.")
        # Anything but a list, a mapping or one plain word is text, such as `*.txt` or `a #1.txt`.
        is_yaml = text.startswith(("[", "{", '"', "'")) or re.fullmatch(r"[\w.+-]*", text)
        parsed[key.strip()] = parse_yaml(text, f"the override of {key}") if is_yaml else text
    return parsed


def apply_overrides(values: Mapping[str, Any], overrides: Overrides) -> dict[str, Any]:
    result = _plain_copy(values)
    parsed = parse_overrides(overrides)
    for key, value in parsed.items():
        *parents, last = _steps(key, result)
        section = result
        for parent in parents:
            if isinstance(section, list):
                section = _item(section, parent, key)
                continue
            inner = section.get(parent)
            if inner is None or inner == "none":
                section[parent] = {}
            elif not isinstance(inner, dict) and not _is_list_of_stages(key, parent, inner):
                if parents[0] != "data" or not isinstance(inner, str | list):
                    raise RecipeError(f"Cannot set {key}: {parent} is a value, not a section.")
                section[parent] = {"path": inner}
            section = section[parent]
        if isinstance(section, list):
            raise RecipeError(f"Cannot set {key}. Name a stage's key, as in stages.0.seq_len.")
        if value is not None and parents not in _NAMED and parents[-1:] != ["weights"]:
            outdated = [other for group in _ALTERNATIVES if last in group for other in group]
            if section.get(last) != value:
                dependents = _DEPENDENTS.get(last, ())
                outdated += [d for d in dependents if not _is_set([*parents, d], parsed)]
            if key == "optimizer.name" and value == "adamw":
                outdated += [own for own in MUON_KEYS if f"optimizer.{own}" not in parsed]
            for other in outdated:
                section.pop(other, None)
        section[last] = _plain_copy(value, text=OverrideText)
    return cast("dict[str, Any]", result)


def _is_list_of_stages(key: str, name: str, value: Any) -> bool:
    return name == "stages" and key.startswith("stages.") and isinstance(value, list)


def _item(stages: Any, number: str, key: str) -> Any:
    found = dict(zip(map(str, range(len(stages))), stages, strict=True)).get(number)
    if not isinstance(found, dict):
        raise RecipeError(f"Cannot set {key}: there is no such stage. They count from 0.")
    return found


def _is_set(steps: Sequence[str], overrides: Mapping[str, Any]) -> bool:
    """Whether an override names this key, or one inside it."""
    return any(f"{key}.".startswith(".".join([*steps, ""])) for key in overrides)


def _steps(key: str, values: Any) -> list[str]:
    """The parts of a dotted key. A name that `values` has, such as `c4.en`, is one part."""
    steps, rest = [], key.split(".", MAX_DEPTH)
    while rest:
        if isinstance(values, list):
            values = {str(number): item for number, item in enumerate(values)}
        names = values if isinstance(values, dict) else {}
        length = next((n for n in range(len(rest), 1, -1) if ".".join(rest[:n]) in names), 1)
        steps.append(".".join(rest[:length]))
        values, rest = names.get(steps[-1]), rest[length:]
    return steps


def _plain_copy(value: Any, text: type[str] | None = None) -> Any:
    """A deep copy in which YAML's aliases no longer share anything, and keys are text."""
    if isinstance(value, Mapping):
        return {str(key): _plain_copy(item, text) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain_copy(item, text) for item in value]
    return text(value) if text and isinstance(value, str) else value


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested sections as dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat
