"""What the features of `datasets` say about values, and the values alone do not."""

import json
from collections.abc import Callable
from typing import Any

Row = dict[str, Any]


class JsonObject(dict[str, Any]):
    """Stored as JSON text. Unlike a struct, it holds a null only where its author put one."""


class ClassLabel(int):
    """The number of a class."""

    name: str | None
    """None for a number without a class, such as the -1 of rows that have no label."""


def row_typer(features: dict[str, Any]) -> Callable[[Row], Row]:
    """Gives a row's values the types above. `features` is as `datasets` writes it in JSON."""
    telling = {
        column: feature
        for column, feature in features.items()
        if any(f'"_type": "{kind}"' in json.dumps(feature) for kind in ("ClassLabel", "Json"))
    }
    return lambda row: row | {c: _typed(row[c], f) for c, f in telling.items() if c in row}


def with_class_names(value: Any) -> Any:
    if isinstance(value, ClassLabel):
        return value.name
    if isinstance(value, list):
        items = list(map(with_class_names, value))
        # All of them apply, so they must not pass for a list of accepted answers.
        are_classes = any(isinstance(item, ClassLabel) for item in value)
        return json.dumps(items, ensure_ascii=False) if are_classes else items
    if type(value) is dict:
        return {key: with_class_names(item) for key, item in value.items()}
    return value


def _typed(value: Any, feature: Any) -> Any:
    while isinstance(feature, list) and feature:
        feature = feature[0]
    if not isinstance(feature, dict):
        return value
    kind = feature.get("_type")
    if kind and "feature" in feature:
        return _typed(value, feature["feature"])
    if isinstance(value, list):
        return [_typed(item, feature) for item in value]
    if isinstance(value, dict):
        if kind == "Json":
            return JsonObject(value)
        return {key: _typed(item, feature.get(key)) for key, item in value.items()}
    if kind == "ClassLabel" and isinstance(value, int) and (names := feature.get("names")):
        label = ClassLabel(value)
        label.name = str(names[value]) if 0 <= value < len(names) else None
        return label
    return value
