"""Llama 1 to 3, and all that share their layout."""

from treadle.architecture.families.family import Family
from treadle.architecture.families.gguf import Gguf
from treadle.architecture.parameters import ParameterSpec
from treadle.architecture.shape import Shape

_META_MODULES = {
    "model.embed_tokens": "tok_embeddings",
    "self_attn.q_proj": "attention.wq",
    "self_attn.k_proj": "attention.wk",
    "self_attn.v_proj": "attention.wv",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "model.norm": "norm",
    "lm_head": "output",
}


def meta_name(spec: ParameterSpec) -> str:
    """A parameter's name in Meta's checkpoints."""
    block = "" if spec.layer is None else f"layers.{spec.layer}."
    return f"{block}{_META_MODULES[spec.module]}.{spec.attribute}"


def is_rotary_table(name: str) -> bool:
    """Whether a stored tensor is RoPE's frequencies, which older files hold beside the weights."""
    return name.endswith(("rotary_emb.inv_freq", "rope.freqs", "freqs_cis"))


def _gguf(_shape: Shape) -> Gguf:
    return Gguf(
        "llama",
        options=("qkv_bias", "output_bias", "mlp_bias"),
        rope_types=("llama3", "linear", "yarn"),
        pairs_neighbours=True,
    )


LLAMA = Family(
    "llama",
    "LlamaForCausalLM",
    defaults={"max_position_embeddings": 2048},
    gguf=_gguf,
    keys={"mlp_bias": "mlp_bias"},
    has_attention_bias=True,
    needs_whole_heads=True,
)
