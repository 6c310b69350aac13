"""What the command line changes in a file: treadle's keys, paths and waivers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from treadle.architecture.shape import FREE_OF_WEIGHTS, Shape
from treadle.errors import RecipeError
from treadle.importers.rules import each, text
from treadle.recipe.overrides import Overrides, apply_overrides, parse_overrides

WAIVE, RELOCATE = "waive", "relocate"
_SIZES = [key for key in Shape.model_fields if key not in FREE_OF_WEIGHTS]


@dataclass(frozen=True)
class UserChanges:
    overrides: dict[str, Any]
    """By dotted treadle key."""
    waived: list[str]
    """Keys of the original, or `all`."""
    moves: dict[str, str]

    @classmethod
    def parse(cls, overrides: Overrides) -> Self:
        """Read overrides. `waive=KEY,KEY` and `relocate=OLD=NEW` may be given many times."""
        single = [overrides] if isinstance(overrides, Mapping) else [[one] for one in overrides]
        keys: dict[str, Any] = {}
        waived, moves = [], {}
        for key, value in (item for one in single for item in parse_overrides(one).items()):
            if key not in (WAIVE, RELOCATE):
                keys[key] = value
            elif key == WAIVE:
                waived += ",".join(_texts(key, value)).replace(",", " ").split()
            else:
                for move in _texts(key, value):
                    old, _, new = move.partition("=")
                    if not old or not new:
                        raise RecipeError(f"Write relocate=OLD=NEW, not relocate={move}.")
                    moves[old] = new
        return cls(keys, waived, moves)

    def displaced(self, values: Mapping[str, Any]) -> list[str]:
        """The keys of a recipe that make no sense once the overrides are applied."""
        model, train, keys = values.get("model"), values.get("train"), []
        if isinstance(model, dict) and model.get("from") and self.overrides.get("model.from"):
            keys += [f"model.{key}" for key in _SIZES if key in model]
        if self.overrides.get("train.compile") is False and isinstance(train, dict):
            keys += [f"train.{key}" for key in train if key == "activation_memory_budget"]
        return keys

    def applied(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """A recipe's values with the overrides. Another base model brings its own sizes."""
        result = apply_overrides(values, ())
        for key in self.displaced(values):
            section, _, name = key.partition(".")
            del result[section][name]
        return apply_overrides(result, self.overrides)


def _texts(key: str, value: Any) -> list[str]:
    try:
        return list(each(text)(value))
    except ValueError:
        raise RecipeError(f"{key} takes text, or a list of texts.") from None
