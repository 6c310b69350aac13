"""Sliding windows, as `config.json` spells them."""

from collections.abc import Callable
from typing import Any

from treadle.architecture.families.config import Config
from treadle.architecture.shape import Shape
from treadle.architecture.window import shortest_pattern

SLIDING, FULL = "sliding_attention", "full_attention"


def read_window(
    config: Config, slides: Callable[[int], bool], rope_theta: Any = None
) -> dict[str, Any] | None:
    """`slides` is the family's rule for the layers, which `layer_types` overrides."""
    if config.get("sliding_window") is None:
        return None
    kinds = config.for_each_layer("layer_types", (SLIDING, FULL)) or [
        SLIDING if slides(layer) else FULL for layer in range(config.layers)
    ]
    if SLIDING not in kinds:
        return None
    pattern = shortest_pattern(["S" if kind == SLIDING else "L" for kind in kinds])
    return {"size": config.count("sliding_window"), "pattern": pattern, "rope_theta": rope_theta}


def read_window_of_all(config: Config) -> dict[str, Any]:
    """For a family in which every layer slides, or none."""
    return {"window": read_window(config.without("layer_types"), lambda _layer: True)}


def write_window(shape: Shape) -> dict[str, Any]:
    kinds = {"layer_types": [SLIDING if block.window else FULL for block in shape.blocks()]}
    return kinds | ({"sliding_window": shape.window.size} if shape.window else {})


def write_window_of_all(shape: Shape) -> dict[str, Any]:
    return {"sliding_window": shape.window.size if shape.window else None}


def sliding_theta(shape: Shape) -> float:
    return (shape.window.rope_theta if shape.window else None) or shape.rope_theta


def read_sliding_theta(config: Config, default: Any) -> Any:
    """For a family whose sliding layers have a RoPE of their own."""
    rope = config.section("rope_parameters").section(SLIDING)
    for key in ("rope_type", "type"):
        if rope.get(key, "default") != "default":
            raise rope.unsupported(key, "models whose sliding layers have no RoPE scaling")
    return rope.get("rope_theta", default)
