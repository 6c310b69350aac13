"""What a family's file says."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Family:
    model_type: str
    class_name: str
    """In transformers."""
    config_defaults: Mapping[str, Any]
    """What transformers assumes where `config.json` leaves a key out."""
    gguf_modules: Mapping[str, str]
    """llama.cpp's name for each module of the table."""
    qkv_bias: bool = False
    """Whether every model of it has one."""
    qk_norm: bool = False
