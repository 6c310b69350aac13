"""OLMo 2: norms after each branch, and on whole queries and keys. OLMo 3 adds sliding layers."""

from typing import Any

from treadle.architecture.families.config import Config
from treadle.architecture.families.family import Family
from treadle.architecture.families.gguf import NORMS_AFTER, Gguf
from treadle.architecture.families.layer_types import (
    FULL,
    SLIDING,
    read_sliding_theta,
    read_window,
    sliding_theta,
    write_window,
)
from treadle.architecture.shape import Shape

_DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}
_IMPLIED = {"norm_placement": "after", "qk_norm": "projection"}
_THETA_OF_3 = 500_000.0


def _read_3(config: Config) -> dict[str, Any]:
    theta = read_sliding_theta(config, None)
    if theta is None and config["rope_theta"] != _THETA_OF_3:
        raise config.invalid(
            "rope_theta",
            f"{_THETA_OF_3:.0f}, unless rope_parameters gives one for {SLIDING}: transformers 4 "
            "and 5 disagree on whether it reaches those layers",
        )
    return {"window": read_window(config, lambda layer: layer % 4 < 3, theta or _THETA_OF_3)}


def _write_3(shape: Shape) -> dict[str, Any]:
    thetas = {SLIDING: sliding_theta(shape), FULL: shape.rope_theta}
    if set(thetas.values()) == {_THETA_OF_3}:
        return write_window(shape)
    ropes = {kind: {"rope_type": "default", "rope_theta": theta} for kind, theta in thetas.items()}
    return write_window(shape) | {"rope_parameters": ropes}


def _gguf(shape: Shape) -> Gguf:
    return Gguf(
        "olmo2",
        options=_IMPLIED,
        lacks={
            "another head_dim than width / heads": shape.heads * shape.head_dim != shape.width,
            "a window.rope_theta other than rope_theta": sliding_theta(shape) != shape.rope_theta,
        },
        pattern="SSSL" if shape.window else None,
        modules=NORMS_AFTER,
        needs_head=True,
    )


OLMO2 = Family(
    "olmo2", "Olmo2ForCausalLM", _DEFAULTS, gguf=_gguf, implied=_IMPLIED, has_attention_bias=True
)
OLMO3 = Family(
    "olmo3",
    "Olmo3ForCausalLM",
    defaults=_DEFAULTS | {"sliding_window": 4096, "rope_theta": _THETA_OF_3},
    gguf=_gguf,
    implied=_IMPLIED,
    read=_read_3,
    write=_write_3,
    has_rope_by_layer_type=True,
    has_attention_bias=True,
)
