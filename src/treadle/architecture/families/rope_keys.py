"""RoPE, as `config.json` spells it in transformers 4 and 5."""

from typing import Any

from treadle.architecture.families.config import Config
from treadle.architecture.families.layer_types import FULL
from treadle.architecture.rope import SCALING_KEYS
from treadle.architecture.shape import Shape

ORIGINAL = "original_max_position_embeddings"
_CONTEXT = "max_position_embeddings"


def rope_section(config: Config, *, by_layer_type: bool) -> Config:
    """The settings of the layers that see all earlier tokens."""
    old, new = config.section("rope_scaling"), config.section("rope_parameters")
    if FULL not in new:
        return old or new
    if not by_layer_type:
        raise config.unsupported("rope_parameters", "one RoPE for all layers in this family")
    return Config(new.section(FULL) | old, config.origin)


def read_scaling(config: Config, rope: Config, types: dict[str, str]) -> dict[str, Any] | None:
    """`types` has our name for each type that the family takes."""
    key = "rope_type" if "rope_type" in rope else "type"
    if rope.get(key, "default") == "default":
        return None
    if (name := types.get(str(rope[key]))) is None:
        names = ", ".join(dict.fromkeys(types.values()))
        raise rope.unsupported(key, f"the RoPE types default, {names} in this family")
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        raise rope.unsupported("mscale", "YaRN with an attention_factor")
    context = config.count(_CONTEXT)
    original = config.count(ORIGINAL, rope.count(ORIGINAL, context))
    stated = {k: v for k, v in rope.items() if v is not None} | {"original_context": original}
    stated.setdefault("factor", context / original if name in ("yarn", "longrope") else None)
    return {"name": name} | {key: stated[key] for key in SCALING_KEYS[name] if key in stated}


def write_rope(shape: Shape, kept: Config) -> dict[str, Any]:
    """In the keys of version 4, which 5 reads too. 4 would silently ignore `rope_parameters`."""
    scaling = shape.rope_scaling
    if scaling is None:
        return {"rope_theta": shape.rope_theta, "rope_scaling": None}
    keys = scaling.model_dump(mode="json", include=set(SCALING_KEYS[scaling.name]))
    keys = {ORIGINAL if k == "original_context" else k: v for k, v in keys.items() if v is not None}
    if scaling.truncate:
        keys.pop("truncate", None)
    values: dict[str, Any] = {"rope_theta": shape.rope_theta}
    if ORIGINAL in kept or scaling.name == "longrope":  # It overrides the one in the section.
        values[ORIGINAL] = scaling.original_context
    if scaling.name != "longrope":
        return values | {"rope_scaling": {"rope_type": scaling.name, **keys}}
    # Version 4 takes only the type and the two lists.
    if kept[_CONTEXT] / keys.pop(ORIGINAL) == scaling.factor:
        del keys["factor"]
    return values | {"rope_scaling": {"type": "longrope", **keys}}
