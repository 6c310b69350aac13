"""Hugging Face's `config.json`, in both directions."""

from collections.abc import Mapping
from typing import Any

from treadle.architecture.families import FAMILIES, MULTIMODAL
from treadle.architecture.families.config import Config
from treadle.architecture.families.family import Family
from treadle.architecture.families.multimodal import Multimodal
from treadle.architecture.families.own import OWN
from treadle.files import NewerFormatError, read_json
from treadle.formats.description import Description, Place, checked_shape
from treadle.text.printable import printable

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
_FORMAT = 1
# These are about the files that were read, or are written again under another name.
_NOT_PASSED_ON = {
    *("_commit_hash", "_from_model_config", "_name_or_path", "auto_map", "tokenizer_class"),
    *("transformers_version", "treadle", "dtype", "rope_parameters", "attention_bias"),
    "quantization_config",
}
_WINDOW_KEYS = ("sliding_window", "use_sliding_window", "max_window_layers")


def to_config(model: Description, family: Family, dtype: str) -> dict[str, Any]:
    base = FAMILIES.get(model.settings.get("model_type", ""), OWN)
    stale = {"layer_types"}
    if base is not family:
        stale |= {*_WINDOW_KEYS, *base.keys.values(), *base.write(model.shape)}
    kept = {key: value for key, value in model.settings.items() if key not in stale}
    own: dict[str, Any] = {"format_version": _FORMAT, "levels": model.levels}
    if block := model.shape.block:
        own |= {"plugin": block.version()}
    kept |= {
        "max_position_embeddings": max(model.context, kept.get("max_position_embeddings", 0)),
        "torch_dtype": dtype,
        "treadle": own | ({"base_type": model.base_type} if model.base_type else {}),
    }
    return family.config(model.shape, kept)


def family_at(place: Place) -> tuple[Family, Multimodal | None]:
    """A folder's family, and the release that holds it beside other parts, if it is one."""
    config = _stated(place)
    kind = str(config.get("model_type"))
    if release := MULTIMODAL.get(kind):
        return release.text, release
    if family := (FAMILIES | {OWN.model_type: OWN}).get(kind):
        return family, None
    raise config.unsupported("model_type", ", ".join(sorted([*FAMILIES, *MULTIMODAL])))


def _stated(place: Place) -> Config:
    return Config(read_json(place.folder / CONFIG), f"{place}/{CONFIG}")


def describe(place: Place) -> Description:
    (family, release), whole = family_at(place), _stated(place)
    stated = release.text_config(whole) if release else whole
    config = family.with_defaults(stated, whole.origin)
    own = _own_section(config)
    shape = checked_shape(family.shape_values(config), config.origin)
    if shape.block:
        shape.block.require_plugin(printable(str(own.get("plugin", ""))))
    context = config.count("max_position_embeddings")
    generation_file = place.folder / GENERATION_CONFIG
    generation = read_json(generation_file) if generation_file.exists() else {}
    stops = generation.get("eos_token_id", config.get("eos_token_id"))
    return Description(
        shape=shape,
        context=context,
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
