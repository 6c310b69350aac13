"""Mistral: Llama with a sliding window."""

from typing import Any

from treadle.architecture.families.family import Family
from treadle.architecture.families.layer_types import (
    read_window,
    write_window,
    write_window_of_all,
)
from treadle.architecture.families.llama import LLAMA
from treadle.architecture.shape import Shape


def _write(shape: Shape) -> dict[str, Any]:
    # Beside `layer_types`, transformers takes it for a Ministral, which has layers of both kinds.
    is_mixed = len({block.window for block in shape.blocks()}) > 1
    return write_window(shape) if is_mixed else write_window_of_all(shape)


MISTRAL = Family(
    "mistral",
    "MistralForCausalLM",
    defaults={"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    gguf=LLAMA.gguf,
    read=lambda config: {"window": read_window(config, lambda _layer: True)},
    write=_write,
)
