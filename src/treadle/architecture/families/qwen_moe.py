"""Qwen3-MoE: Qwen3 with experts, in some layers or in all."""

from typing import Any

from treadle.architecture.families.config import Config
from treadle.architecture.families.expert_keys import (
    ONE_BY_ONE,
    read_experts,
    renormalizes,
    write_experts,
)
from treadle.architecture.families.family import Family
from treadle.architecture.families.gguf import Gguf
from treadle.architecture.families.layer_types import read_window_of_all, write_window_of_all
from treadle.architecture.shape import Shape
from treadle.architecture.window import shortest_pattern


def _read(config: Config) -> dict[str, Any]:
    dense, step = config.get("mlp_only_layers") or [], config.count("decoder_sparse_step")
    if not isinstance(dense, list):
        raise config.invalid("mlp_only_layers", "a list of layers")
    letters = ["D" if n in dense or (n + 1) % step else "E" for n in range(config.layers)]
    experts = read_experts(
        config,
        128,
        renormalize=config["norm_topk_prob"],
        pattern=shortest_pattern(letters),
        dense_ffn=config.count("intermediate_size") if "D" in letters else None,
    )
    window = read_window_of_all(config) if config.get("use_sliding_window") else {}
    return {"ffn": config.count("moe_intermediate_size"), **experts, **window}


def _write(shape: Shape) -> dict[str, Any]:
    dense = [block for block in shape.blocks() if not block.experts]
    return {
        **write_experts(shape, "num_experts"),
        "norm_topk_prob": renormalizes(shape),
        "moe_intermediate_size": shape.ffn,
        "intermediate_size": dense[0].ffn if dense else shape.ffn,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [block.layer for block in dense],
        "use_sliding_window": shape.window is not None,
        **write_window_of_all(shape),
    }


def _gguf(shape: Shape) -> Gguf:
    lacks = {
        "dense layers": not all(block.experts for block in shape.blocks()),
        "experts.renormalize off": not renormalizes(shape),
    }
    return Gguf("qwen3moe", options=("experts", "qk_norm"), lacks=lacks)


QWEN3_MOE = Family(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    defaults={
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "moe_intermediate_size": 768,
        "num_experts_per_tok": 8,
        "decoder_sparse_step": 1,
        "norm_topk_prob": False,
    },
    gguf=_gguf,
    implied={"qk_norm": True},
    read=_read,
    write=_write,
    modules=ONE_BY_ONE,
    has_attention_bias=True,
)
