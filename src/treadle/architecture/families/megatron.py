"""What megatron-core's GPT model calls each setting and parameter, and how it fuses them."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from treadle.architecture.families.config import Config
from treadle.architecture.parameters import ParameterSpec
from treadle.errors import InputError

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
_NEEDED = {"normalization": "RMSNorm", "swiglu": True, "position_embedding_type": "rope"}
_MUST_BE_OFF = (
    *("num_experts", "multi_latent_attention", "mtp_num_layers", "hybrid_override_pattern"),
    *("rotary_interleaved", "rotary_seq_len_interpolation_factor", "no_rope_freq", "window_size"),
    *("apply_layernorm_1p", "layernorm_zero_centered_gamma", "qk_l2_norm", "softmax_scale"),
    *("apply_residual_connection_post_layernorm", "attention_output_gate", "use_mup", "spec"),
    *("squared_relu", "quick_geglu", "activation_func_clamp_value", "glu_linear_offset"),
    "experimental_attention_variant",
)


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


def shape_values(args: Config, rows: int) -> dict[str, Any]:
    """The keys of a `Shape`, from Megatron-LM's arguments and the rows of the embedding."""
    wrong = [key for key, value in _NEEDED.items() if args.get(key) != value]
    wrong += ["softmax_type"] * (args.get("softmax_type", "vanilla") != "vanilla")
    for key in (*wrong, *filter(args.get, _MUST_BE_OFF)):
        raise InputError(
            f"{args.origin}: {key} is {args.get(key)}. Of Megatron's models treadle reads the "
            "dense ones with RMSNorm, SwiGLU and plain or Llama 3's RoPE."
        )
    width, heads = args.count("hidden_size"), args.count("num_attention_heads")
    has_bias = args.get("add_bias_linear", True)
    factor = args.get("rope_scaling_factor", 8.0)
    return {
        "width": width,
        "layers": args.count("num_layers"),
        "heads": heads,
        "kv_heads": args.count("num_query_groups") if args.get("group_query_attention") else heads,
        "head_dim": args.count("kv_channels", width // heads),
        "ffn": args.count("ffn_hidden_size"),
        "vocab_size": rows,
        "tie_embeddings": not args.get("untie_embeddings_and_output_weights"),
        "qkv_bias": has_bias or args.get("add_qkv_bias", False),
        "output_bias": has_bias,
        "mlp_bias": has_bias,
        "qk_norm": args.get("qk_layernorm", False),
        "norm_eps": args.get("norm_epsilon", args.get("layernorm_epsilon", 1e-5)),
        "rope_theta": args.get("rotary_base", 10_000),
        "rope_fraction": args.get("rotary_percent", 1.0),
        "rope_scaling": {"factor": factor} if args.get("use_rope_scaling") else None,
    }
