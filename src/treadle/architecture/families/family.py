"""What a family's file says, and the keys of `config.json` that all families share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from treadle.architecture.families.config import Config
from treadle.architecture.families.gguf import Gguf
from treadle.architecture.shape import Shape
from treadle.errors import InputError

_SIZES = {
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "ffn": "intermediate_size",
    "vocab_size": "vocab_size",
}
_ROPE_KEYS = {
    "factor": "factor",
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
    "original_context": "original_max_position_embeddings",
}
# Settings that change what a model computes, with the values that mean our decoder.
_FIXED: dict[str, tuple[tuple[Any, ...], str]] = {
    "hidden_act": (("silu", "swish"), "silu"),
    "mlp_bias": ((False,), "models without that bias"),
    "partial_rotary_factor": ((1,), "models that rotate whole heads"),
    "rope_interleaved": ((False,), "models whose rotary positions pair halves"),
    "is_causal": ((True,), "causal models"),
    "quantization_config": ((), "unquantized weights"),
    "dual_chunk_attention_config": ((), "plain attention"),
}


@dataclass(frozen=True, eq=False)
class Family:
    model_type: str
    class_name: str
    """In transformers."""
    defaults: Mapping[str, Any]
    """What transformers assumes where `config.json` leaves a key out."""
    gguf: Callable[[Shape], Gguf]
    write: Callable[[Shape, int | None], dict[str, Any]]
    """Its own keys of `config.json`, for a shape and a window."""
    implied: Mapping[str, Any] = field(default_factory=dict)
    """The keys of `Shape` that all its models share."""
    window: Callable[[Config], int | None] | None = None
    """The sliding window, if any layer has one."""
    needs_whole_heads: bool = False
    """Whether transformers refuses heads that do not divide the width."""
    imposes_tokenizer: bool = False
    """Whether transformers 5 splits its text by Qwen's rules, whatever its files say."""

    def shape_values(self, config: Config) -> dict[str, Any]:
        """The keys of `Shape`, from a `config.json` with its defaults."""
        rope = config.section("rope_scaling") or config.section("rope_parameters")
        self._refuse_other_settings(Config(config | rope, config.origin))
        sizes = {ours: config.count(theirs) for ours, theirs in _SIZES.items()}
        type_key = "rope_type" if "rope_type" in rope else "type"
        if rope.get(type_key, "default") not in ("default", "llama3"):
            raise rope.unsupported(type_key, "the RoPE scaling types default and llama3")
        scaling = {ours: rope.get(theirs) for ours, theirs in _ROPE_KEYS.items()}
        return {
            **sizes,
            "kv_heads": config.count("num_key_value_heads", sizes["heads"]),
            "head_dim": config.count("head_dim", sizes["width"] // sizes["heads"]),
            "tie_embeddings": config.get("tie_word_embeddings", False),
            "qkv_bias": bool(config.get("attention_bias")),
            "norm_eps": config.get("rms_norm_eps", 1e-6),
            "rope_theta": rope.get("rope_theta", config.get("rope_theta", 10_000.0)),
            "rope_scaling": scaling if rope.get(type_key) == "llama3" else None,
            **self.implied,
        }

    def config(self, shape: Shape) -> dict[str, Any]:
        """The keys of `config.json` that all families share."""
        scaling = shape.rope_scaling and {"rope_type": "llama3"} | {
            theirs: getattr(shape.rope_scaling, ours) for ours, theirs in _ROPE_KEYS.items()
        }
        return {
            "architectures": [self.class_name],
            "model_type": self.model_type,
            **{theirs: getattr(shape, ours) for ours, theirs in _SIZES.items()},
            "num_key_value_heads": shape.kv_heads,
            "head_dim": shape.head_dim,
            "hidden_act": "silu",
            "rms_norm_eps": shape.norm_eps,
            "tie_word_embeddings": shape.tie_embeddings,
            # transformers 5 reads these keys of version 4. Version 4 ignores 5's
            # `rope_parameters`, and would silently rotate by its defaults.
            "rope_theta": shape.rope_theta,
            "rope_scaling": scaling,
        }

    def holds(self, shape: Shape, window: int | None) -> bool:
        """Whether it can describe a model: whether what it writes reads back the same."""
        if (window and not self.window) or (self.needs_whole_heads and shape.width % shape.heads):
            return False
        written = self.config(shape) | self.write(shape, window)
        written["treadle"] = {}
        try:
            return Shape(**self.shape_values(Config(written, self.model_type))) == shape
        except InputError:
            return False

    def zero_tensors(self, shape: Shape) -> dict[str, tuple[int, ...]]:
        """Zeros that it expects, since `attention_bias` stands for the output's bias too."""
        if not self.write(shape, None).get("attention_bias"):
            return {}
        outputs = (spec for spec in shape.matrices() if spec.writes_residual == "attention")
        return {spec.bias().name: (shape.width,) for spec in outputs}

    def _refuse_other_settings(self, config: Config) -> None:
        # The first Llama conversions spelled it LLaMAForCausalLM.
        expected = [self.class_name]
        if str(config.get("architectures") or expected).lower() != str(expected).lower():
            raise config.unsupported("architectures", self.class_name)
        for key, (allowed, supported) in _FIXED.items():
            if config.get(key) is not None and config[key] not in allowed:
                raise config.unsupported(key, supported)
        # In a model that we wrote, the output bias is there only as zeros.
        may_have_bias = "qkv_bias" in self.implied or config.get("treadle") is not None
        if config.get("attention_bias") and not may_have_bias:
            raise config.unsupported("attention_bias", "models with no attention output bias")
