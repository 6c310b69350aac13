"""Mistral: Llama with a sliding window."""

from treadle.architecture.families.family import Family
from treadle.architecture.families.llama import LLAMA

MISTRAL = Family(
    "mistral",
    "MistralForCausalLM",
    config_defaults={
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    gguf_modules=LLAMA.gguf_modules,
)
