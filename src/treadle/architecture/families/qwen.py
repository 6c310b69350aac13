"""Qwen2, which has biases on queries, keys and values, and Qwen3, which norms the first two."""

from treadle.architecture.families.family import Family
from treadle.architecture.families.llama import LLAMA

_DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_NORMS = {"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"}

QWEN2 = Family("qwen2", "Qwen2ForCausalLM", _DEFAULTS, LLAMA.gguf_modules, qkv_bias=True)
QWEN3 = Family(
    "qwen3",
    "Qwen3ForCausalLM",
    _DEFAULTS | {"head_dim": 128},
    {**LLAMA.gguf_modules, **_NORMS},
    qk_norm=True,
)
