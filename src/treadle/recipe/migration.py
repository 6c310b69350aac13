"""Reading what the first edition stored: its saved recipes, and its hashes."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from treadle.architecture.window import Window
from treadle.recipe.overrides import apply_overrides, flatten

if TYPE_CHECKING:
    from treadle.recipe.schema import Recipe

# Saved recipes state every key, and a person would not write all of these.
_SIGNS_OF_SAVING = {
    "train.max_bad_steps",
    "train.reduced_precision_reduction",
    "logging.slow_data",
    "parallel.reshard_after_forward",
}
_HASHED_MOMENTUM = {"muon": 0.9, "adamw": 0.95}


def migrated(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """A recipe's values. The first edition saved no `defaults`, and a momentum for AdamW."""
    keys = flatten(values)
    if "defaults" in keys or not keys.keys() >= _SIGNS_OF_SAVING:
        return values
    changes: dict[str, Any] = {"defaults": 1}
    if keys.get("optimizer.name") == "adamw":
        changes["optimizer.momentum"] = None
    return apply_overrides(values, changes)


def has_unstated_window(recipe: "Recipe") -> bool:
    """The first edition's recipes had no key for a window, and their rows stayed within it."""
    window = recipe.model.window
    is_idle = isinstance(window, Window) and window.size >= recipe.data.seq_len
    return recipe.defaults == 1 and is_idle


def stored_identity(recipe: "Recipe") -> dict[str, Any]:
    """`recipe.identity()` in the form that folders of its edition hold, or hold the hash of."""
    identity = recipe.identity()
    if recipe.defaults > 1:
        return identity
    identity = {key: value for key, value in identity.items() if not key.startswith("eval.")}
    identity["model.from"] = recipe.model.from_
    optimizer = recipe.optimizer
    if optimizer.name == "adamw" or optimizer.momentum is None:
        name = optimizer.name_for(from_model=recipe.model.from_ is not None)
        identity["optimizer.momentum"] = _HASHED_MOMENTUM[name]
    return {key: v for key, v in identity.items() if not (key.endswith(".loop_drills") and v == 0)}
