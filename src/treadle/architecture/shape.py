"""A model's sizes, and the one table of parameters that follows from them."""

import math
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from treadle.architecture.block import BlockSpec
from treadle.architecture.experts import Experts
from treadle.architecture.parameters import ParameterSpec
from treadle.architecture.plugin_block import PluginBlock
from treadle.architecture.rope import RopeScaling
from treadle.architecture.window import Window
from treadle.sections.fields import Count, Positive, Section

MOST_LAYERS = 4096
FREE_OF_WEIGHTS = ("rope_theta", "rope_scaling", "norm_eps", "window")
"""The keys that may differ from those of a trained model."""
IDLE_SCALING = "rope_scaling has no effect: every layer has no RoPE, or the window's own rope_theta"
_OF_EVERY_FAMILY = {"tie_embeddings", "norm_eps", "rope_theta", "rope_scaling"}

Activation = Literal["silu", "gelu_tanh", "clamped_swiglu"]
NormPlacement = Literal["before", "after", "both"]
QkNorm = bool | Literal["projection"]
RopeFraction = Annotated[float, Field(gt=0, le=1)]
RopePattern = Annotated[str, Field(pattern="^[RN]+$")]


class Shape(Section):
    """Everything that decides what a model computes from its weights. See `recipe.Model`."""

    width: Count
    layers: Count
    heads: Count
    kv_heads: Count
    head_dim: Count
    ffn: Count
    vocab_size: Count
    tie_embeddings: bool = True
    qkv_bias: bool = False
    qk_norm: QkNorm = False
    norm_eps: Positive = 1e-5
    rope_theta: Positive = 10_000.0
    rope_scaling: RopeScaling | None = None
    rope_fraction: RopeFraction = 1.0
    rope_pattern: RopePattern = "R"
    window: Window | None = None
    norm_placement: NormPlacement = "before"
    zero_centered_norms: bool = False
    activation: Activation = "silu"
    swiglu_limit: Positive = 7.0
    swiglu_alpha: Positive = 1.702
    experts: Experts | None = None
    output_bias: bool = False
    mlp_bias: bool = False
    qkv_clip: Positive | None = None
    sinks: bool = False
    attention_cap: Positive | None = None
    logit_cap: Positive | None = None
    embedding_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    attention_multiplier: Positive | None = None
    logit_divisor: Positive = 1.0
    block: PluginBlock | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.heads % self.kv_heads:
            raise ValueError(f"kv_heads ({self.kv_heads}) must divide heads ({self.heads})")
        if self.head_dim % 2:
            raise ValueError(f"head_dim ({self.head_dim}) must be even, for rotary positions")
        if self.rope_size % 2 or not self.rope_size:
            raise ValueError(f"rope_fraction must leave an even size, not {self.rope_size}")
        if self.window and self.window.pattern.index("S") >= self.layers:
            raise ValueError(f"window.pattern has no S among the first {self.layers} letters")
        if self.experts and self.experts.pattern.index("E") >= self.layers:
            raise ValueError(f"experts.pattern has no E among the first {self.layers} letters")
        for key in ("swiglu_limit", "swiglu_alpha"):
            if key in self.options() and self.activation != "clamped_swiglu":
                raise ValueError(f"{key} has no effect without activation: clamped_swiglu")
        scaling, count = self.rope_scaling, self.rope_size // 2
        if scaling and scaling.name == "longrope":
            for factors in (scaling.short_factor, scaling.long_factor):
                if len(factors or ()) != count:
                    raise ValueError(f"short_factor and long_factor each need {count} numbers")
        if scaling and scaling.name == "yarn" and self.rope_theta <= 1:
            raise ValueError("yarn needs a rope_theta above 1")
        return self

    @property
    def rope_size(self) -> int:
        return int(self.head_dim * self.rope_fraction)

    @property
    def has_idle_scaling(self) -> bool:
        """Whether `rope_scaling` is there and reaches no layer."""
        ropes = (block.rope for block in self.blocks())
        return self.rope_scaling is not None and not any(rope and rope.scaling for rope in ropes)

    @property
    def attention_scale(self) -> float:
        return self.attention_multiplier or 1 / math.sqrt(self.head_dim)

    def options(self) -> dict[str, Any]:
        """The keys in which it departs from Llama."""
        stated = {key: getattr(self, key) for key in self.model_dump(exclude_defaults=True)}
        return {
            key: value
            for key, value in stated.items()
            if key not in _OF_EVERY_FAMILY and not Shape.model_fields[key].is_required()
        }

    def slides_within(self, length: int) -> bool:
        """Whether a window hides anything in sequences of this length."""
        return self.window is not None and self.window.size < length

    @property
    def has_plain_softmax(self) -> bool:
        return not (self.attention_cap or self.sinks)

    def needs_mask(self, length: int) -> bool:
        """Whether even a row of one document takes more than a plain causal kernel."""
        return self.slides_within(length) or not self.has_plain_softmax

    def computes_as(self, other: "Shape") -> bool:
        """Whether the two are one model, however they spell it."""

        def meaning(shape: Shape) -> list[Any]:
            spelled = {"window", "rope_pattern", "attention_multiplier", "embedding_multiplier"}
            left_out = dict.fromkeys(spelled, True) | {"experts": {"pattern", "dense_ffn"}}
            layers = [(b.window, b.rope, b.ffn, b.experts is None) for b in shape.blocks()]
            return [shape.model_dump(exclude=left_out), layers]

        return meaning(self) == meaning(other) and all(
            math.isclose(getattr(self, key), getattr(other, key), rel_tol=1e-6)
            for key in ("attention_scale", "embedding_multiplier")
        )

    def norm(self, module: str, size: int) -> ParameterSpec:
        start: Literal["zeros", "ones"] = "zeros" if self.zero_centered_norms else "ones"
        return ParameterSpec(module, (size,), "norms", start=start)

    def blocks(self) -> list[BlockSpec]:
        return [BlockSpec(self, layer) for layer in range(self.layers)]

    def table(self) -> Mapping[str, ParameterSpec]:
        """Every parameter, under Hugging Face's names. A tied head has no entry."""
        return _table(self, id(self.block.offered()) if self.block else None)

    def tensors(self) -> dict[str, tuple[int, ...]]:
        return {name: spec.size for name, spec in self.table().items()}

    def matrices(self) -> list[ParameterSpec]:
        """Those of the blocks."""
        return [spec for spec in self.table().values() if spec.kind == "matrices"]

    def vocabulary_tables(self) -> list[ParameterSpec]:
        """The embedding, and the head unless it is tied."""
        return [spec for spec in _around(self) if spec.kind in ("embedding", "head")]

    def head(self) -> ParameterSpec:
        """As it is where it is not tied."""
        return ParameterSpec("lm_head", (self.vocab_size, self.width), "head", split_dim=0)

    @property
    def parameters(self) -> int:
        return sum(spec.values for spec in self.table().values())

    @property
    def active_parameters(self) -> int:
        """Without the experts that a token does not go through."""
        return self.parameters - sum(b.parameters - b.active_parameters for b in self.blocks())

    def flops_per_token(self, seq_len: int) -> int:
        """Forward and backward."""
        return _flops_per_token(self, seq_len)


@lru_cache(16)
def _flops_per_token(shape: Shape, seq_len: int) -> int:
    return 6 * shape.head().values + sum(b.flops_per_token(seq_len) for b in shape.blocks())


def _around(shape: Shape) -> Iterator[ParameterSpec]:
    """The embedding, and then what follows the blocks."""
    size = (shape.vocab_size, shape.width)
    yield ParameterSpec("model.embed_tokens", size, "embedding", split_dim=0)
    yield shape.norm("model.norm", shape.width)
    if not shape.tie_embeddings:
        yield shape.head()


@lru_cache(16)
def _table(shape: Shape, _block: int | None) -> dict[str, ParameterSpec]:
    """A plug-in that is loaded anew offers another class as `_block`, and so a new table."""
    embedding, *after = _around(shape)
    blocks = (spec for block in shape.blocks() for spec in block.table())
    return {spec.name: spec for spec in (embedding, *blocks, *after)}
