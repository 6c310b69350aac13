"""Qwen2, which has biases on queries, keys and values, and Qwen3, which norms the first two."""

from treadle.architecture.families.config import Config
from treadle.architecture.families.family import Family
from treadle.architecture.families.gguf import Gguf
from treadle.architecture.families.llama import LLAMA
from treadle.architecture.shape import Shape

_DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def _window(config: Config) -> int | None:
    if not config.get("use_sliding_window") or config["sliding_window"] is None:
        return None
    if kinds := config.get("layer_types"):
        slides = "sliding_attention" in str(kinds)
    else:
        full_layers = config["max_window_layers"]
        slides = not isinstance(full_layers, int) or full_layers < config.count("num_hidden_layers")
    return config.count("sliding_window") if slides else None


def _gguf_of_2(shape: Shape) -> Gguf:
    """llama.cpp's `llama` takes biases, any head size and Llama 3's scaling. `qwen2` does not."""
    is_plain = shape.heads * shape.head_dim == shape.width and not shape.rope_scaling
    return Gguf("qwen2") if is_plain else LLAMA.gguf(shape)


def _gguf_of_3(shape: Shape) -> Gguf:
    return Gguf("qwen3", lacks={"both qk_norm and Llama 3's rope_scaling": shape.rope_scaling})


QWEN2 = Family(
    "qwen2",
    "Qwen2ForCausalLM",
    defaults=_DEFAULTS,
    gguf=_gguf_of_2,
    write=lambda _shape, _window: {"use_sliding_window": False},
    implied={"qkv_bias": True},
    window=_window,
    imposes_tokenizer=True,
)
QWEN3 = Family(
    "qwen3",
    "Qwen3ForCausalLM",
    defaults=_DEFAULTS | {"head_dim": 128},
    gguf=_gguf_of_3,
    write=lambda shape, _window: {"use_sliding_window": False, "attention_bias": shape.qkv_bias},
    implied={"qk_norm": True},
    window=_window,
)
