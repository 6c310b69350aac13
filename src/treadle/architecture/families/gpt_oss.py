"""gpt-oss: experts with biases and a clamped SwiGLU, attention sinks, and alternating windows."""

from typing import Any

from treadle.architecture.families.config import Config
from treadle.architecture.families.expert_keys import read_experts, write_experts
from treadle.architecture.families.family import Family
from treadle.architecture.families.gguf import NORMS_AFTER, Gguf
from treadle.architecture.families.layer_types import read_window, write_window
from treadle.architecture.families.rope_keys import ORIGINAL
from treadle.architecture.shape import Shape

_IMPLIED = {"activation": "clamped_swiglu", "sinks": True, "mlp_bias": True}
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, ORIGINAL: 4096}


def _read(config: Config) -> dict[str, Any]:
    window = read_window(config, lambda layer: layer % 2 == 0)
    return read_experts(config, 128, router_bias=True) | {"window": window}


def _write(shape: Shape) -> dict[str, Any]:
    # Without the section, transformers would take the releases' YaRN.
    rope = {} if shape.rope_scaling else {"rope_scaling": {"rope_type": "default"}}
    return write_experts(shape) | write_window(shape) | rope


def _gguf(shape: Shape) -> Gguf:
    return Gguf(
        "gpt-oss",
        options=(*_IMPLIED, "experts", "qkv_bias", "output_bias"),
        lacks={"no output_bias": not shape.output_bias},
        pattern="SL",
        modules=NORMS_AFTER,
        needs_head=True,
        may_round_yarn=True,
    )


GPT_OSS = Family(
    "gpt_oss",
    "GptOssForCausalLM",
    defaults={
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000.0,
        "rope_parameters": _YARN,
        "attention_bias": True,
        "num_experts_per_tok": 4,
    },
    gguf=_gguf,
    implied=_IMPLIED,
    keys={"swiglu_limit": "swiglu_limit", "swiglu_alpha": "swiglu_alpha"},
    read=_read,
    write=_write,
    modules={
        "mlp.gate": "mlp.router",
        "mlp.experts.gate_proj": "mlp.experts.gate_up_proj",
        "mlp.experts.up_proj": "mlp.experts.gate_up_proj",
    },
    interleaves_experts=True,
    quantization="mxfp4",
    has_attention_bias=True,
)
