"""OLMoE: experts, and norms on whole queries and keys."""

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
from treadle.architecture.shape import Shape


def _read(config: Config) -> dict[str, Any]:
    heads, width = config.count("num_attention_heads"), config.count("hidden_size")
    if config.count("head_dim", width // heads) * heads != width:
        raise config.invalid("head_dim", "hidden_size / num_attention_heads in this family")
    return read_experts(config, 64, renormalize=config["norm_topk_prob"])


def _write(shape: Shape) -> dict[str, Any]:
    return write_experts(shape, "num_experts") | {"norm_topk_prob": renormalizes(shape)}


def _gguf(shape: Shape) -> Gguf:
    lacks = {
        "experts.renormalize": renormalizes(shape),
        "fewer kv_heads than heads": shape.kv_heads != shape.heads,
    }
    return Gguf("olmoe", options=("experts", "qk_norm"), lacks=lacks, needs_head=True)


OLMOE = Family(
    "olmoe",
    "OlmoeForCausalLM",
    defaults={
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
    },
    gguf=_gguf,
    implied={"qk_norm": "projection"},
    keys={"qkv_clip": "clip_qkv"},
    read=_read,
    write=_write,
    modules=ONE_BY_ONE,
    has_attention_bias=True,
)
