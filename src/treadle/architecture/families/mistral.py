"""Mistral: Llama with a sliding window."""

from treadle.architecture.families.config import Config
from treadle.architecture.families.family import Family
from treadle.architecture.families.llama import LLAMA


def _window(config: Config) -> int | None:
    return None if config["sliding_window"] is None else config.count("sliding_window")


MISTRAL = Family(
    "mistral",
    "MistralForCausalLM",
    defaults={"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    gguf=LLAMA.gguf,
    write=lambda _shape, window: {"sliding_window": window},
    window=_window,
)
