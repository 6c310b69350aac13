"""Experts, as `config.json` and GGUF spell them."""

from typing import Any

from treadle.architecture.families.config import Config
from treadle.architecture.shape import Shape

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
ONE_BY_ONE = {f"mlp.experts.{name}": f"mlp.experts.{{}}.{name}" for name in PROJECTIONS}
"""The `modules` of a family that stores each expert's matrices apart."""
_COUNTS = ("num_local_experts", "num_experts")


def read_experts(config: Config, default_count: int, **others: Any) -> dict[str, Any]:
    """transformers takes the count under either name."""
    key = next((key for key in _COUNTS if key in config), _COUNTS[0])
    count, active = config.count(key, default_count), config.count("num_experts_per_tok")
    return {"experts": {"count": count, "active": active, **others}}


def write_experts(shape: Shape, count_key: str = _COUNTS[0]) -> dict[str, Any]:
    if shape.experts is None:
        return {}
    return {count_key: shape.experts.count, "num_experts_per_tok": shape.experts.active}


def renormalizes(shape: Shape) -> bool:
    return shape.experts is not None and shape.experts.renormalize
