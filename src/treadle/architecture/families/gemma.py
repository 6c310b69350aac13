"""Gemma 2 and 3: norms on both sides of each branch, and layers that slide between full ones."""

import math
from typing import Any

from treadle.architecture.families.config import Config
from treadle.architecture.families.family import Family
from treadle.architecture.families.gguf import NORMS_AFTER, Gguf
from treadle.architecture.families.layer_types import (
    read_sliding_theta,
    read_window,
    sliding_theta,
    write_window,
)
from treadle.architecture.families.multimodal import Multimodal
from treadle.architecture.shape import Shape

_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
_IMPLIED = {"norm_placement": "both", "zero_centered_norms": True}
_IN_GGUF = (*_IMPLIED, "activation", "embedding_multiplier", "attention_multiplier")


def _read(config: Config, period: int, rope_theta: Any = None) -> dict[str, Any]:
    scalar = config.number("query_pre_attn_scalar")
    return {
        "embedding_multiplier": math.sqrt(config.count("hidden_size")),
        "attention_multiplier": None if scalar == config["head_dim"] else scalar**-0.5,
        "window": read_window(config, lambda layer: (layer + 1) % period > 0, rope_theta),
    }


def _read_3(config: Config) -> dict[str, Any]:
    if config.get("attn_logit_softcapping"):  # transformers would ignore it.
        raise config.unsupported("attn_logit_softcapping", "Gemma 3 without that cap")
    theta = read_sliding_theta(config, config["rope_local_base_freq"])
    return _read(config, config.count("sliding_window_pattern"), theta)


def _write(shape: Shape) -> dict[str, Any]:
    return {"query_pre_attn_scalar": round(shape.attention_scale**-2), **write_window(shape)}


def _lacks(shape: Shape, layers_of_27b: int) -> dict[str, bool]:
    """llama.cpp does not read the attention's scale. It knows the 27B model by its depth."""
    scalar = shape.width // shape.heads if shape.layers == layers_of_27b else shape.head_dim
    is_assumed = math.isclose(shape.attention_scale, scalar**-0.5, rel_tol=1e-6)
    return {
        f"another attention_multiplier than 1/sqrt({scalar})": not is_assumed,
        "the activation silu": shape.activation == "silu",
    }


def _gguf_of_2(shape: Shape) -> Gguf:
    lacks = {
        "an untied head": not shape.tie_embeddings,
        "no attention_cap or no logit_cap": not (shape.attention_cap and shape.logit_cap),
    }
    return Gguf(
        "gemma2",
        options=(*_IN_GGUF, "attention_cap", "logit_cap"),
        lacks=_lacks(shape, 46) | lacks,
        pattern="SL",
        settings={
            "attn_logit_softcapping": shape.attention_cap or 0.0,
            "final_logit_softcapping": shape.logit_cap or 0.0,
        },
        modules=NORMS_AFTER,
    )


def _gguf_of_3(shape: Shape) -> Gguf:
    return Gguf(
        "gemma3",
        options=(*_IN_GGUF, "qk_norm"),
        lacks=_lacks(shape, 62),
        pattern="SSSSSL",
        settings={"rope.freq_base_swa": sliding_theta(shape)},
        modules=NORMS_AFTER,
    )


GEMMA2 = Family(
    "gemma2",
    "Gemma2ForCausalLM",
    defaults=_DEFAULTS
    | {"vocab_size": 256_000, "max_position_embeddings": 8192}
    | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    gguf=_gguf_of_2,
    implied=_IMPLIED,
    keys={"attention_cap": "attn_logit_softcapping", "logit_cap": "final_logit_softcapping"},
    read=lambda config: _read(config, period=2),
    write=_write,
    activation_key="hidden_activation",
    has_attention_bias=True,
    needs_whole_heads=True,
)
GEMMA3 = Family(
    "gemma3_text",
    "Gemma3ForCausalLM",
    defaults=_DEFAULTS
    | {"vocab_size": 262_208, "max_position_embeddings": 131_072, "sliding_window_pattern": 6}
    | {"rope_theta": 1e6, "rope_local_base_freq": 1e4},
    gguf=_gguf_of_3,
    implied=_IMPLIED | {"qk_norm": True},
    keys={"logit_cap": "final_logit_softcapping"},
    read=_read_3,
    write=lambda shape: _write(shape) | {"rope_local_base_freq": sliding_theta(shape)},
    activation_key="hidden_activation",
    has_rope_by_layer_type=True,
    has_attention_bias=True,
    needs_whole_heads=True,
)
GEMMA3_WITH_VISION = Multimodal(
    "gemma3",
    "Gemma3ForConditionalGeneration",
    GEMMA3,
    other_modules=("vision_tower", "multi_modal_projector"),
    ignored_keys=("final_logit_softcapping",),
)
