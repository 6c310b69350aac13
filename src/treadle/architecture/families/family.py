"""What a family's file says, and the keys of `config.json` that all families share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import ValidationError

from treadle.architecture.families.config import Config
from treadle.architecture.families.gguf import Gguf
from treadle.architecture.families.rope_keys import read_scaling, rope_section, write_rope
from treadle.architecture.families.storage import Stacking
from treadle.architecture.parameters import ParameterSpec, stacked
from treadle.architecture.shape import Shape
from treadle.errors import InputError

_SIZES = {
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "ffn": "intermediate_size",
    "vocab_size": "vocab_size",
}
_ACTIVATIONS = {"silu": "silu", "gelu_tanh": "gelu_pytorch_tanh"}
_ROPE_TYPES = {name: name for name in ("llama3", "linear", "yarn")}
# Settings that change what a model computes. Unless its family has the key, these values pass.
_FIXED: dict[str, tuple[tuple[Any, ...], str]] = {
    "mlp_bias": ((False,), "models of this family without that bias"),
    "partial_rotary_factor": ((1,), "models of this family that rotate whole heads"),
    "rope_interleaved": ((False,), "models whose rotary positions pair halves"),
    "is_causal": ((True,), "causal models"),
    "use_bidirectional_attention": ((False,), "causal models"),
    "quantization_config": ((), "unquantized weights"),
    "dual_chunk_attention_config": ((), "plain attention"),
}


def _nothing(_: object) -> dict[str, Any]:
    return {}


@dataclass(frozen=True, eq=False)
class Family:
    model_type: str
    class_name: str
    """In transformers."""
    defaults: Mapping[str, Any]
    """What transformers assumes where `config.json` leaves a key out."""
    gguf: Callable[[Shape], Gguf]
    implied: Mapping[str, Any] = field(default_factory=dict)
    """The keys of `Shape` that all its models share."""
    keys: Mapping[str, str] = field(default_factory=dict)
    """Keys of `Shape` that `config.json` has under another name."""
    read: Callable[[Config], dict[str, Any]] = _nothing
    """Further keys of `Shape`, from `config.json`."""
    write: Callable[[Shape], dict[str, Any]] = _nothing
    """The way back."""
    modules: Mapping[str, str] = field(default_factory=dict)
    """Its files' names for modules of the table. Those that share a name are stacked. `{}` is an
    expert's number, where each has tensors of its own."""
    interleaves_experts: bool = False
    """Whether its experts are stored as `Stacking.is_interleaved` says, as bare parameters."""
    quantization: str | None = None
    """The `quant_method` of its releases, if they have one that is read."""
    activation_key: str = "hidden_act"
    rope_types: dict[str, str] = field(default_factory=_ROPE_TYPES.copy)
    has_rope_by_layer_type: bool = False
    has_attention_bias: bool = False
    """Whether it has that key, which stands for biases on all four projections."""
    needs_whole_heads: bool = False
    """Whether transformers refuses heads that do not divide the width."""
    imposes_tokenizer: bool = False
    """Whether transformers 5 splits its text by Qwen's rules, whatever its files say."""

    def with_defaults(self, stated: Mapping[str, Any], origin: str) -> Config:
        return Config({**self.defaults, **stated}, origin)

    def shape_values(self, config: Config) -> dict[str, Any]:
        """The keys of `Shape`, from a `config.json` with its defaults."""
        rope = rope_section(config, by_layer_type=self.has_rope_by_layer_type)
        scaling = read_scaling(config, rope, self.rope_types)
        if self.has_rope_by_layer_type and rope.get("truncate") is False:
            raise rope.unsupported("truncate", "true in this family, as transformers does")
        config = Config(config | rope, config.origin)
        self._refuse_other_settings(config)
        sizes = {ours: config.count(theirs) for ours, theirs in _SIZES.items()}
        return {
            **sizes,
            "kv_heads": config.count("num_key_value_heads", sizes["heads"]),
            "head_dim": config.count("head_dim", sizes["width"] // sizes["heads"]),
            "tie_embeddings": config.get("tie_word_embeddings", False),
            "activation": self._activation(config),
            "norm_eps": config.get("rms_norm_eps", 1e-6),
            "rope_theta": config.get("rope_theta", 10_000.0),
            "rope_scaling": scaling,
            **self._attention_biases(config),
            **{ours: config[key] for ours, key in self.keys.items() if config.get(key) is not None},
            **self.implied,
            **self.read(config),
        }

    def config(self, shape: Shape, kept: Mapping[str, Any]) -> dict[str, Any]:
        """`config.json`. `kept` has the context, and what else the shape does not say."""
        config = {
            **kept,
            "architectures": [self.class_name],
            "model_type": self.model_type,
            **{theirs: getattr(shape, ours) for ours, theirs in {**_SIZES, **self.keys}.items()},
            "num_key_value_heads": shape.kv_heads,
            "head_dim": shape.head_dim,
            self.activation_key: _ACTIVATIONS.get(shape.activation, "silu"),
            "rms_norm_eps": shape.norm_eps,
            "tie_word_embeddings": shape.tie_embeddings,
            **write_rope(shape, Config(kept, self.model_type)),
            **({"attention_bias": shape.qkv_bias} if self.has_attention_bias else {}),
            **self.write(shape),
        }
        if shape.output_bias:
            config["treadle"] = {**config["treadle"], "output_bias": True}
        return config

    def respelled(self, shape: Shape) -> Shape | None:
        """The shape as it reads back from this family's files, if that is still the same model."""
        if self.needs_whole_heads and shape.width % shape.heads:
            return None
        written = self.config(shape, {"max_position_embeddings": 1, "treadle": {}})
        try:
            read = Shape(**self.shape_values(self.with_defaults(written, self.model_type)))
        except (InputError, ValidationError):
            return None
        return read if read.computes_as(shape) else None

    def tensors(self, shape: Shape) -> dict[str, list[ParameterSpec]]:
        """Each tensor of its files, with the parameters whose rows it holds."""

        def name(spec: ParameterSpec) -> str:
            theirs = replace(spec, module=self.modules.get(spec.module, spec.module))
            if spec.is_per_expert and self.interleaves_experts:
                return theirs.path + ("_bias" if spec.kind == "biases" else "")
            return theirs.name

        return stacked(shape.table().values(), name)

    def stackings(self, shape: Shape) -> dict[str, Stacking]:
        """The same, with each one's layout, and the experts' numbers filled in."""
        found = {}
        for name, specs in self.tensors(shape).items():
            is_interleaved = self.interleaves_experts and specs[0].is_per_expert
            for expert in range(specs[0].size[0]) if "{}" in name else [None]:
                found[name.format(expert)] = Stacking(tuple(specs), expert, is_interleaved)
        return found

    def zero_tensors(self, shape: Shape) -> dict[str, tuple[int, ...]]:
        """Zeros that it expects, where a model has only three of `attention_bias`'s four."""
        if not (self.has_attention_bias and shape.qkv_bias) or shape.output_bias:
            return {}
        outputs = (spec for spec in shape.matrices() if spec.writes_residual == "attention")
        return {spec.bias().name: (shape.width,) for spec in outputs}

    def _attention_biases(self, config: Config) -> dict[str, bool]:
        if not config.get("attention_bias") or "qkv_bias" in self.implied:
            return {}
        if not self.has_attention_bias:
            raise config.unsupported("attention_bias", "models of this family without it")
        # In a model that we wrote, the output's bias is zeros unless we say otherwise.
        is_real = config.get("treadle") is None or config.section("treadle").get("output_bias")
        return {"qkv_bias": True, "output_bias": bool(is_real)}

    def _activation(self, config: Config) -> str:
        names = {theirs: ours for ours, theirs in _ACTIVATIONS.items()} | {"swish": "silu"}
        stated = config.get(self.activation_key) or self.defaults.get(self.activation_key, "silu")
        if str(stated) not in names:
            raise config.unsupported(self.activation_key, " and ".join(_ACTIVATIONS.values()))
        return names[stated]

    def _refuse_other_settings(self, config: Config) -> None:
        config.expect_class(self.class_name)
        if self.quantization == config.section("quantization_config").get("quant_method", ""):
            config = config.without("quantization_config")
        for key, (allowed, supported) in _FIXED.items():
            if key not in self.keys.values() and config.get(key) not in (None, *allowed):
                raise config.unsupported(key, supported)
