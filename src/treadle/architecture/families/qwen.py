"""Qwen2, which has biases on queries, keys and values, and Qwen3, which norms the first two."""

from typing import Any

from treadle.architecture.families.config import Config
from treadle.architecture.families.family import Family
from treadle.architecture.families.gguf import Gguf
from treadle.architecture.families.layer_types import read_window, write_window
from treadle.architecture.families.llama import LLAMA
from treadle.architecture.shape import Shape

_DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def _read(config: Config) -> dict[str, Any]:
    def slides(layer: int) -> bool:
        return config["max_window_layers"] == 0 or layer >= config.count("max_window_layers")

    return {"window": read_window(config, slides) if config.get("use_sliding_window") else None}


def _write(shape: Shape) -> dict[str, Any]:
    if shape.window is None:
        return {"use_sliding_window": False}
    first = shape.window.pattern.index("S")
    return {"use_sliding_window": True, "max_window_layers": first, **write_window(shape)}


def _gguf_of_2(shape: Shape) -> Gguf:
    """llama.cpp's `llama` takes biases, any head size and Llama 3's scaling. `qwen2` does not."""
    is_llama3 = shape.rope_scaling and shape.rope_scaling.name == "llama3"
    if is_llama3 or shape.heads * shape.head_dim != shape.width:
        return LLAMA.gguf(shape)
    return Gguf("qwen2", options=("qkv_bias",))


QWEN2 = Family(
    "qwen2",
    "Qwen2ForCausalLM",
    defaults=_DEFAULTS,
    gguf=_gguf_of_2,
    implied={"qkv_bias": True},
    read=_read,
    write=_write,
    imposes_tokenizer=True,
)
QWEN3 = Family(
    "qwen3",
    "Qwen3ForCausalLM",
    defaults=_DEFAULTS | {"head_dim": 128},
    gguf=lambda _shape: Gguf("qwen3", options=("qk_norm", "qkv_bias")),
    implied={"qk_norm": True},
    read=_read,
    write=_write,
    has_attention_bias=True,
)
