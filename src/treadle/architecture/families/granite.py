"""Granite: Llama with four multipliers."""

from dataclasses import replace

from treadle.architecture.families.family import Family
from treadle.architecture.families.gguf import Gguf
from treadle.architecture.families.llama import LLAMA
from treadle.architecture.shape import Shape

_MULTIPLIERS = {
    "embedding_multiplier": "embedding_multiplier",
    "residual_multiplier": "residual_multiplier",
    "attention_multiplier": "attention_multiplier",
    "logit_divisor": "logits_scaling",
}


def _gguf(shape: Shape) -> Gguf:
    llama = LLAMA.gguf(shape)
    settings = {
        "embedding_scale": shape.embedding_multiplier,
        "residual_scale": shape.residual_multiplier,
        "attention.scale": shape.attention_scale,
        "logit_scale": shape.logit_divisor,
    }
    options = (*llama.options, *_MULTIPLIERS)
    return replace(llama, architecture="granite", options=options, settings=settings)


GRANITE = Family(
    "granite",
    "GraniteForCausalLM",
    defaults={"max_position_embeddings": 2048, "attention_multiplier": 1.0},
    gguf=_gguf,
    keys=_MULTIPLIERS | {"mlp_bias": "mlp_bias"},
    write=lambda shape: {"attention_multiplier": shape.attention_scale},
    has_attention_bias=True,
)
