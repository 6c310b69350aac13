"""Mixtral: Mistral with experts."""

from dataclasses import replace

from treadle.architecture.families.expert_keys import read_experts, write_experts
from treadle.architecture.families.family import Family
from treadle.architecture.families.layer_types import read_window_of_all, write_window_of_all
from treadle.architecture.families.llama import LLAMA

MIXTRAL = Family(
    "mixtral",
    "MixtralForCausalLM",
    defaults={
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_experts_per_tok": 2,
    },
    gguf=lambda shape: replace(LLAMA.gguf(shape), options=("experts",)),
    read=lambda config: read_experts(config, 8) | read_window_of_all(config),
    write=lambda shape: write_experts(shape) | write_window_of_all(shape),
    modules={
        "mlp.gate": "block_sparse_moe.gate",
        "mlp.experts.gate_proj": "block_sparse_moe.experts.{}.w1",
        "mlp.experts.down_proj": "block_sparse_moe.experts.{}.w2",
        "mlp.experts.up_proj": "block_sparse_moe.experts.{}.w3",
    },
)
