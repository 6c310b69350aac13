"""What other programs call the models that treadle can train. Each family has a file."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from treadle.architecture.families.family import Family
from treadle.architecture.families.gemma import GEMMA2, GEMMA3, GEMMA3_WITH_VISION
from treadle.architecture.families.gguf import Gguf
from treadle.architecture.families.gpt_oss import GPT_OSS
from treadle.architecture.families.granite import GRANITE
from treadle.architecture.families.granite_moe import GRANITE_MOE
from treadle.architecture.families.llama import LLAMA
from treadle.architecture.families.mistral import MISTRAL
from treadle.architecture.families.mixtral import MIXTRAL
from treadle.architecture.families.olmo import OLMO2, OLMO3
from treadle.architecture.families.olmoe import OLMOE
from treadle.architecture.families.own import OWN
from treadle.architecture.families.phi import PHI3
from treadle.architecture.families.qwen import QWEN2, QWEN3
from treadle.architecture.families.qwen_moe import QWEN3_MOE
from treadle.architecture.families.smollm import SMOLLM3
from treadle.architecture.shape import Shape
from treadle.architecture.window import Window
from treadle.errors import InputError

# Where several hold a shape, the earlier one is taken.
_DENSE = (LLAMA, MISTRAL, QWEN2, QWEN3, GEMMA2, GEMMA3, OLMO2, OLMO3, GRANITE, PHI3, SMOLLM3)
_WITH_EXPERTS = (MIXTRAL, QWEN3_MOE, OLMOE, GRANITE_MOE, GPT_OSS)
FAMILIES = {family.model_type: family for family in (*_DENSE, *_WITH_EXPERTS)}
MULTIMODAL = {release.model_type: release for release in (GEMMA3_WITH_VISION,)}


def family_of(shape: Shape, base: object = None, *, has_qwens_tokenizer: bool = False) -> Family:
    """The first that holds a shape: one made for its tokenizer, that of its base, or any."""

    def preference(family: Family) -> tuple[bool, bool]:
        return has_qwens_tokenizer and family.imposes_tokenizer, family.model_type == base

    ordered = sorted(FAMILIES.values(), key=preference, reverse=True)
    return next((family for family in ordered if family.respelled(shape)), OWN)


def without_family(shape: Shape) -> str | None:
    """Why no other program can run a shape, if that is so."""
    if family_of(shape) is not OWN:
        return None
    keys = [*shape.options(), *(["rope_scaling"] if shape.rope_scaling else [])]
    return f"No family that treadle can export has this model's {', '.join(keys)}."


@lru_cache(16)
def gguf_of(shape: Shape) -> Gguf:
    if reason := without_family(shape):
        raise InputError(reason)
    # llama.cpp takes the tokenizer from the file, so no family is passed over for it.
    family = family_of(shape, has_qwens_tokenizer=True)
    gguf = family.gguf(shape)
    if lacking := list(gguf.lacking(family.respelled(shape) or shape)):
        raise InputError(
            f"llama.cpp has no {gguf.architecture} model with {', or with '.join(lacking)}. "
            "Export this one with --format hf."
        )
    return gguf


def with_first_editions_window(shape: Shape, traits: Mapping[str, Any]) -> Shape:
    """The first edition's runs stayed within a window, and noted only its size beside the shape."""
    if not traits.get("sliding_window"):
        return shape
    settings = traits.get("settings", {})
    window = {"size": traits["sliding_window"]}
    if family := FAMILIES.get(settings.get("model_type")):
        window = family.read(family.with_defaults(settings, "the base model"))["window"]
    return shape.model_copy(update={"window": Window(**window)})
