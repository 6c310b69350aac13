"""What megatron-core's GPT model calls each parameter, and how it fuses them."""

from collections.abc import Container
from dataclasses import dataclass

from treadle.architecture.parameters import ParameterSpec

EMBEDDING = "embedding.word_embeddings.weight"
_QKV = "self_attention.linear_qkv."
_PREFIXES = {
    "model.embed_tokens": "embedding.word_embeddings.",
    "input_layernorm": f"{_QKV}layer_norm_",
    "self_attn.q_proj": _QKV,
    "self_attn.k_proj": _QKV,
    "self_attn.v_proj": _QKV,
    "self_attn.q_norm": "self_attention.q_layernorm.",
    "self_attn.k_norm": "self_attention.k_layernorm.",
    "self_attn.o_proj": "self_attention.linear_proj.",
    "post_attention_layernorm": "mlp.linear_fc1.layer_norm_",
    "mlp.gate_proj": "mlp.linear_fc1.",
    "mlp.up_proj": "mlp.linear_fc1.",
    "mlp.down_proj": "mlp.linear_fc2.",
    "model.norm": "decoder.final_layernorm.",
    "lm_head": "output_layer.",
}
_HALVES = {"mlp.gate_proj": "_w", "mlp.up_proj": "_v"}


@dataclass(frozen=True)
class MegatronPlace:
    key: str
    layer: int | None
    """Its index in the first dimension, where one tensor holds all layers."""
    is_grouped: bool
    """Whether the fused rows go group by group: a group's queries, its key and its value."""


def megatron_place(spec: ParameterSpec, stored: Container[str]) -> MegatronPlace:
    """Where a parameter lies in a checkpoint that has the keys `stored`."""
    prefix = _PREFIXES.get(spec.module, f"{spec.module}.")
    name, is_grouped = prefix + spec.attribute, prefix == _QKV
    if spec.layer is None:
        return MegatronPlace(name, None, is_grouped)
    own = f"decoder.layers.{spec.layer}.{name}"
    for key in (own, own + _HALVES.get(spec.module, "")):
        if key in stored:
            return MegatronPlace(key, None, is_grouped)
    return MegatronPlace(f"decoder.layers.{name}", spec.layer, is_grouped)
