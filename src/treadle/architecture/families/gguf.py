"""What a family's file says of llama.cpp."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from treadle.architecture.parameters import ParameterSpec

_MODULES = {
    "model.embed_tokens": "token_embd",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.down_proj": "ffn_down",
    "mlp.up_proj": "ffn_up",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "model.norm": "output_norm",
    "lm_head": "output",
}


@dataclass(frozen=True)
class Gguf:
    """One model, as an architecture of llama.cpp."""

    architecture: str
    modules: Mapping[str, str] = field(default_factory=dict)
    """Its names for modules of the table, where they are not Llama's."""
    pairs_neighbours: bool = False
    """Whether RoPE turns neighbouring rows together. We pair the halves of a head."""
    lacks: Mapping[str, object] = field(default_factory=dict)
    """What the architecture cannot compute, each with whether this model has it."""

    def name(self, spec: ParameterSpec) -> str:
        block = "" if spec.layer is None else f"blk.{spec.layer}."
        return f"{block}{(_MODULES | dict(self.modules))[spec.module]}.{spec.attribute}"
