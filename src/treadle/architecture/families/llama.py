"""Llama 1 to 3, and all that share their layout."""

from treadle.architecture.families.family import Family

# For each module of the table, its name in llama.cpp and in Meta's checkpoints.
_MODULES = {
    "model.embed_tokens": ("token_embd", "tok_embeddings"),
    "self_attn.q_proj": ("attn_q", "attention.wq"),
    "self_attn.k_proj": ("attn_k", "attention.wk"),
    "self_attn.v_proj": ("attn_v", "attention.wv"),
    "self_attn.o_proj": ("attn_output", "attention.wo"),
    "mlp.gate_proj": ("ffn_gate", "feed_forward.w1"),
    "mlp.down_proj": ("ffn_down", "feed_forward.w2"),
    "mlp.up_proj": ("ffn_up", "feed_forward.w3"),
    "input_layernorm": ("attn_norm", "attention_norm"),
    "post_attention_layernorm": ("ffn_norm", "ffn_norm"),
    "model.norm": ("output_norm", "norm"),
    "lm_head": ("output", "output"),
}
META_MODULES = {ours: meta for ours, (_, meta) in _MODULES.items()}

LLAMA = Family(
    "llama",
    "LlamaForCausalLM",
    config_defaults={"max_position_embeddings": 2048},
    gguf_modules={ours: gguf for ours, (gguf, _) in _MODULES.items()},
)
