"""What other programs call the models that treadle can train. Each family has a file."""

from functools import lru_cache

from treadle.architecture.families.family import Family
from treadle.architecture.families.gguf import Gguf
from treadle.architecture.families.llama import LLAMA
from treadle.architecture.families.mistral import MISTRAL
from treadle.architecture.families.qwen import QWEN2, QWEN3
from treadle.architecture.shape import Shape
from treadle.errors import InputError

FAMILIES = {family.model_type: family for family in (LLAMA, MISTRAL, QWEN2, QWEN3)}


def family_of(
    shape: Shape, window: int | None, base: object = None, *, has_qwens_tokenizer: bool
) -> Family:
    """The first that holds a model: one made for its tokenizer, that of its base, or any."""

    def preference(family: Family) -> tuple[bool, bool]:
        return has_qwens_tokenizer and family.imposes_tokenizer, family.model_type == base

    ordered = sorted(FAMILIES.values(), key=preference, reverse=True)
    return next(family for family in ordered if family.holds(shape, window))


@lru_cache(16)
def gguf_of(shape: Shape) -> Gguf:
    # llama.cpp takes the tokenizer from the file, so no family is passed over for it.
    gguf = family_of(shape, None, has_qwens_tokenizer=True).gguf(shape)
    if lacking := [what for what, is_needed in gguf.lacks.items() if is_needed]:
        raise InputError(
            f"llama.cpp has no {gguf.architecture} model with {', or with '.join(lacking)}. "
            "Export this one with --format hf."
        )
    return gguf
