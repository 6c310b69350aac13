"""Hugging Face's `config.json`, in both directions."""

from collections.abc import Mapping
from typing import Any

from treadle.architecture.families import FAMILIES
from treadle.architecture.families.config import Config
from treadle.architecture.families.family import Family
from treadle.files import NewerFormatError, read_json
from treadle.formats.description import Description, Place, checked_shape

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
_FORMAT = 1
# These are about the files that were read, or are written again under another name.
_NOT_PASSED_ON = {
    *("_commit_hash", "_from_model_config", "_name_or_path", "auto_map", "tokenizer_class"),
    *("transformers_version", "treadle", "dtype", "rope_parameters", "attention_bias"),
}
_WINDOW_KEYS = ("sliding_window", "use_sliding_window", "max_window_layers", "layer_types")


def to_config(model: Description, family: Family, dtype: str) -> dict[str, Any]:
    kept = dict(model.settings)
    if kept.get("model_type") != family.model_type:
        kept = {key: value for key, value in kept.items() if key not in _WINDOW_KEYS}
    own = {"format_version": _FORMAT, "levels": model.levels}
    return {
        **family.write(model.shape, model.sliding_window),
        **kept,
        **family.config(model.shape),
        "max_position_embeddings": max(model.context, kept.get("max_position_embeddings", 0)),
        "torch_dtype": dtype,
        "treadle": own | ({"base_type": model.base_type} if model.base_type else {}),
    }


def family_at(place: Place) -> Family:
    config = Config(read_json(place.folder / CONFIG), f"{place}/{CONFIG}")
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise config.unsupported("model_type", ", ".join(FAMILIES))
    return FAMILIES[kind]


def describe(place: Place) -> Description:
    family, stated = family_at(place), read_json(place.folder / CONFIG)
    config = Config({**family.defaults, **stated}, f"{place}/{CONFIG}")
    own = _own_section(config)
    shape = checked_shape(family.shape_values(config), config.origin)
    window = family.window(config) if family.window else None
    context = config.count("max_position_embeddings")
    generation_file = place.folder / GENERATION_CONFIG
    generation = read_json(generation_file) if generation_file.exists() else {}
    stops = generation.get("eos_token_id", config.get("eos_token_id"))
    return Description(
        shape=shape,
        context=min(context, window or context),
        sliding_window=window,
        levels=own.count("levels") if own.get("levels") else None,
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


def _own_section(config: Config) -> Config:
    own = config.section("treadle")
    if own and (version := own.count("format_version")) > _FORMAT:
        raise NewerFormatError(
            f"{config.origin} has treadle.format_version {version}, and this treadle reads up to "
            f"{_FORMAT}. Upgrade treadle."
        )
    return own
