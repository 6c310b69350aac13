"""Hugging Face's `config.json`, in both directions."""

from collections.abc import Mapping
from typing import Any

from treadle.architecture.families import FAMILIES
from treadle.architecture.shape import Shape
from treadle.errors import InputError
from treadle.files import NewerFormatError, read_json
from treadle.formats.description import (
    Description,
    Place,
    checked_shape,
    unsupported,
    whole_number,
)

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
_FORMAT = 1
_SIZES = {
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "ffn": "intermediate_size",
    "vocab_size": "vocab_size",
}
_ROPE_KEYS = {
    "factor": "factor",
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
    "original_context": "original_max_position_embeddings",
}
# Settings that change what a model computes, with the values that mean our decoder.
_FIXED: dict[str, tuple[tuple[Any, ...], str]] = {
    "hidden_act": (("silu", "swish"), "silu"),
    "mlp_bias": ((False,), "models without that bias"),
    "partial_rotary_factor": ((1,), "models that rotate whole heads"),
    "rope_interleaved": ((False,), "models whose rotary positions pair halves"),
    "is_causal": ((True,), "causal models"),
    "quantization_config": ((), "unquantized weights"),
    "dual_chunk_attention_config": ((), "plain attention"),
}
# These are about the files that were read, or are written again under another name.
_NOT_PASSED_ON = {
    *("_commit_hash", "_from_model_config", "_name_or_path", "auto_map", "tokenizer_class"),
    *("transformers_version", "treadle", "dtype", "rope_parameters", "attention_bias"),
}
_WINDOW_KEYS = ("sliding_window", "use_sliding_window", "max_window_layers", "layer_types")


def family(model: Description, *, has_qwens_tokenizer: bool) -> str:
    """The model type under which transformers computes what our decoder does.

    transformers 5 gives every `qwen2` Qwen's way of splitting text, whatever its files say.
    """
    shape, base = model.shape, model.settings.get("model_type")
    if shape.qk_norm:
        return "qwen3"
    # transformers 5 refuses a Llama whose heads do not divide its width.
    can_be_llama = not model.sliding_window and shape.width % shape.heads == 0
    if shape.qkv_bias:
        return "qwen2" if has_qwens_tokenizer or base == "qwen2" or not can_be_llama else "llama"
    return "llama" if can_be_llama and base != "mistral" else "mistral"


def zero_tensors(shape: Shape) -> dict[str, tuple[int, ...]]:
    """Zeros that Llama and Qwen3 expect: they have one switch for the QKV and the output bias."""
    outputs = (spec for spec in shape.matrices() if spec.writes_residual == "attention")
    return {spec.bias().name: (shape.width,) for spec in outputs if shape.qkv_bias}


def to_config(model: Description, kind: str, dtype: str) -> dict[str, Any]:
    shape, kept = model.shape, dict(model.settings)
    if kept.get("model_type") != kind:
        kept = {key: value for key, value in kept.items() if key not in _WINDOW_KEYS}
    scaling = shape.rope_scaling and {"rope_type": "llama3"} | {
        theirs: getattr(shape.rope_scaling, ours) for ours, theirs in _ROPE_KEYS.items()
    }
    attention: dict[str, dict[str, Any]] = {
        "llama": {"attention_bias": shape.qkv_bias, "mlp_bias": False},
        "mistral": {"sliding_window": model.sliding_window},
        "qwen2": {"use_sliding_window": False},
        "qwen3": {"use_sliding_window": False, "attention_bias": shape.qkv_bias},
    }
    own = {"format_version": _FORMAT, "levels": model.levels}
    return {
        **attention[kind],
        **kept,
        "architectures": [FAMILIES[kind].class_name],
        "model_type": kind,
        **{theirs: getattr(shape, ours) for ours, theirs in _SIZES.items()},
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": shape.norm_eps,
        "tie_word_embeddings": shape.tie_embeddings,
        "max_position_embeddings": max(model.context, kept.get("max_position_embeddings", 0)),
        # transformers 5 reads these three keys of version 4. Version 4 ignores 5's
        # `rope_parameters`, and would silently rotate by its defaults.
        "rope_theta": shape.rope_theta,
        "rope_scaling": scaling,
        "torch_dtype": dtype,
        "treadle": own | ({"base_type": model.base_type} if model.base_type else {}),
    }


def describe(place: Place) -> Description:
    origin = f"{place}/{CONFIG}"
    config = read_json(place.folder / CONFIG)
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise unsupported(origin, "model_type", kind or "missing", ", ".join(FAMILIES))
    stated, config = config, {**FAMILIES[kind].config_defaults, **config}
    own = _own_section(config, origin)
    _refuse_other_settings(config, origin)
    shape = _shape(config, origin)
    window = _sliding_window(config, shape.layers, origin)
    context = whole_number(config, "max_position_embeddings", origin)
    generation_file = place.folder / GENERATION_CONFIG
    generation = read_json(generation_file) if generation_file.exists() else {}
    stops = generation.get("eos_token_id", config.get("eos_token_id"))
    return Description(
        shape=shape,
        context=min(context, window or context),
        sliding_window=window,
        levels=whole_number(own, "levels", origin) if own.get("levels") else None,
        stop_ids=tuple(
            stop
            for stop in (stops if isinstance(stops, list) else [stops])
            if isinstance(stop, int) and 0 <= stop < shape.vocab_size
        ),
        sampling=_passed_on(generation),
        settings=_passed_on(stated) | {"max_position_embeddings": context},
        base_type=str(own["base_type"]) if own.get("base_type") else None,
    )


def _passed_on(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in _NOT_PASSED_ON}


def _section(config: Mapping[str, Any], key: str, origin: str) -> dict[str, Any]:
    section = config.get(key) or {}
    if not isinstance(section, dict):
        raise InputError(f"{origin}: {key} must be a JSON object or null.")
    return section


def _own_section(config: Mapping[str, Any], origin: str) -> dict[str, Any]:
    own = _section(config, "treadle", origin)
    if own and (version := whole_number(own, "format_version", origin)) > _FORMAT:
        raise NewerFormatError(
            f"{origin} has treadle.format_version {version}, and this treadle reads up to "
            f"{_FORMAT}. Upgrade treadle."
        )
    return own


def _refuse_other_settings(config: Mapping[str, Any], origin: str) -> None:
    expected = FAMILIES[config["model_type"]].class_name
    # The first Llama conversions spelled it LLaMAForCausalLM.
    if str(config.get("architectures") or [expected]).lower() != str([expected]).lower():
        raise unsupported(origin, "architectures", config["architectures"], expected)
    rope = _rope_section(config, origin)
    for key, (allowed, supported) in _FIXED.items():
        value = rope.get(key, config.get(key))
        if value is not None and value not in allowed:
            raise unsupported(origin, key, value, supported)
    # In a model that we wrote, the output bias is there only as zeros.
    may_have_bias = config["model_type"] == "qwen2" or config.get("treadle")
    if config.get("attention_bias") and not may_have_bias:
        raise unsupported(origin, "attention_bias", "true", "models with no attention output bias")


def _rope_section(config: Mapping[str, Any], origin: str) -> dict[str, Any]:
    return _section(config, "rope_scaling", origin) or _section(config, "rope_parameters", origin)


def _shape(config: Mapping[str, Any], origin: str) -> Shape:
    sizes = {ours: whole_number(config, theirs, origin) for ours, theirs in _SIZES.items()}
    rope = _rope_section(config, origin)
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type not in ("default", "llama3"):
        raise unsupported(origin, "the RoPE scaling type", rope_type, "default and llama3")
    scaling = {ours: rope.get(theirs) for ours, theirs in _ROPE_KEYS.items()}
    kind = config["model_type"]
    values = sizes | {
        "kv_heads": whole_number(config, "num_key_value_heads", origin, sizes["heads"]),
        "head_dim": whole_number(config, "head_dim", origin, sizes["width"] // sizes["heads"]),
        "tie_embeddings": config.get("tie_word_embeddings", False),
        "qkv_bias": FAMILIES[kind].qkv_bias or bool(config.get("attention_bias")),
        "qk_norm": FAMILIES[kind].qk_norm,
        "norm_eps": config.get("rms_norm_eps", 1e-6),
        "rope_theta": rope.get("rope_theta", config.get("rope_theta", 10_000.0)),
        "rope_scaling": scaling if rope_type == "llama3" else None,
    }
    return checked_shape(values, origin)


def _sliding_window(config: Mapping[str, Any], layers: int, origin: str) -> int | None:
    slides = config["model_type"] == "mistral"
    if config["model_type"].startswith("qwen") and config.get("use_sliding_window"):
        if kinds := config.get("layer_types"):
            slides = "sliding_attention" in str(kinds)
        else:
            full_layers = config["max_window_layers"]
            slides = not isinstance(full_layers, int) or full_layers < layers
    if not slides or config["sliding_window"] is None:
        return None
    return whole_number(config, "sliding_window", origin)
