"""The `model` section, and the complete shape that it resolves to."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from treadle.architecture.experts import Experts
from treadle.architecture.plugin_block import PluginBlock
from treadle.architecture.rope import RopeScaling
from treadle.architecture.shape import (
    IDLE_SCALING,
    MOST_LAYERS,
    Activation,
    NormPlacement,
    RopeFraction,
    RopePattern,
    Shape,
)
from treadle.architecture.window import Window
from treadle.sections.fields import Count, PathOrHubId, Positive, Section
from treadle.sections.marks import Added

_NEW = Added(2, before=None)


class Init(Section):
    """How weights start when there is no `from`."""

    name: Literal["gpt2", "lingua", "mitchell"] = "gpt2"
    """`gpt2`: normal, with output projections divided by sqrt(2 layers). `lingua` and `mitchell`
    (OLMo's): truncated normals that scale with the width and shrink with depth."""
    std: Positive | None = None
    """The base deviation. Default: 0.02 for `gpt2`, otherwise 1/sqrt(fan-in)."""
    depth: Literal["current", "global", "width", "none"] = "current"
    """For `lingua`: output projections shrink by the layer's own depth, by the model's depth, by
    width / 4096, or not at all."""

    @model_validator(mode="after")
    def _depth_is_linguas(self) -> Self:
        if self.depth != "current" and self.name != "lingua":
            raise ValueError("depth applies only to name: lingua")
        return self


class Carry(Section):
    """What to take over, besides the weights, when `from` is a treadle run or checkpoint."""

    optimizer: bool = False
    """The optimizer's moments."""
    data: bool = False
    """The position in each source, and the order of the rows, whatever `seed` is."""
    step: bool = False
    """The step, and with it the place in this recipe's schedule."""


class Model(Section):
    """A shape, or `from` to start from weights. With both, the sizes must agree."""

    from_: PathOrHubId | None = Field(None, alias="from")
    """A hub id, a Hugging Face, Meta or Megatron folder, or a treadle run or checkpoint."""
    revision: str | None = None
    """The hub branch, tag or commit of `from`. The saved recipe records the commit."""
    carry: Carry = Field(default_factory=Carry)
    width: Count | None = None
    """The size of the residual stream."""
    layers: Count | None = Field(None, le=MOST_LAYERS)
    """The number of blocks."""
    heads: Count | None = None
    """Query heads. Default: one for each 64 of `width`."""
    kv_heads: Count | None = None
    """Key and value heads. Default: `heads`."""
    head_dim: Count | None = None
    """Default: `width` / `heads`."""
    ffn: Count | None = None
    """The hidden size of the gated MLP, or of each expert. Default: 8/3 of `width`, rounded up to
    a multiple of 128."""
    experts: Annotated[Experts | None, _NEW] = None
    vocab_size: Count | None = None
    """Rows of the embedding; may exceed the tokenizer's. Default: the tokenizer's size, rounded
    up to a multiple of 64, or the rows of `from` where those suffice. More than `from` has grow
    its embedding."""
    tie_embeddings: bool | None = None
    """Use the embedding as the head. Default: true."""
    qkv_bias: bool | None = None
    """Biases on the query, key and value projections, as in Qwen2. Default: false."""
    qk_norm: bool | Literal["projection"] | None = None
    """RMSNorm on each query and key head, as in Qwen3, or with `projection` on all heads together,
    as in OLMo 2. Default: false."""
    norm_eps: Positive | None = None
    """Default: 1e-5."""
    rope_theta: Positive | None = None
    """Default: 10000. It may differ from that of `from`."""
    rope_scaling: RopeScaling | Literal["none"] | None = None
    """`none` switches off the scaling that `from` has."""
    rope_fraction: Annotated[RopeFraction | None, _NEW] = None
    """The part of each head that RoPE turns. Default: 1."""
    rope_pattern: Annotated[RopePattern | None, _NEW] = None
    """A letter for each layer, repeated as often as needed: `R` has RoPE, and `N` no positions.
    SmolLM3 has `RRRN`. Default: `R`."""
    window: Annotated[Window | Literal["none"] | None, _NEW] = None
    """`none` switches off the window that `from` has."""
    norm_placement: Annotated[NormPlacement | None, _NEW] = None
    """Whether attention and the MLP have a norm before them, after them as in OLMo 2, or both as
    in Gemma. Default: `before`."""
    zero_centered_norms: Annotated[bool | None, _NEW] = None
    """A norm's gain is 1 + its weight, as in Gemma. Default: false."""
    activation: Annotated[Activation | None, _NEW] = None
    """Of the MLP's gate. `clamped_swiglu` is gpt-oss's (up + 1) gate sigmoid(alpha gate). Default:
    `silu`."""
    swiglu_limit: Annotated[Positive | None, _NEW] = None
    """For `clamped_swiglu`: bounds the gate from above, and up on both sides. Default: 7."""
    swiglu_alpha: Annotated[Positive | None, _NEW] = None
    """For `clamped_swiglu`. Default: 1.702."""
    output_bias: Annotated[bool | None, _NEW] = None
    """A bias on the attention's output projection. Default: false."""
    mlp_bias: Annotated[bool | None, _NEW] = None
    """Biases on the MLP's three projections. Default: false."""
    qkv_clip: Annotated[Positive | None, _NEW] = None
    """Clamps queries, keys and values to plus or minus this, after their norms."""
    sinks: Annotated[bool | None, _NEW] = None
    """Each head has a learned score, which joins the softmax without a value. Default: false."""
    attention_cap: Annotated[Positive | None, _NEW] = None
    """A soft cap c on the attention's scores: c tanh(x / c)."""
    logit_cap: Annotated[Positive | None, _NEW] = None
    """The same on the logits."""
    embedding_multiplier: Annotated[Positive | None, _NEW] = None
    """Multiplies the embedding. Default: 1."""
    residual_multiplier: Annotated[Positive | None, _NEW] = None
    """Multiplies what attention and the MLP add to the residual stream. Default: 1."""
    attention_multiplier: Annotated[Positive | None, _NEW] = None
    """Multiplies the attention's scores. Default: 1/sqrt(`head_dim`)."""
    logit_divisor: Annotated[Positive | None, _NEW] = None
    """Divides the logits, before `logit_cap`. Default: 1."""
    block: Annotated[PluginBlock | None, _NEW] = None
    init: Init = Field(default_factory=Init)

    @model_validator(mode="after")
    def _shape_or_weights(self) -> Self:
        if self.from_ is None:
            if self.width is None or self.layers is None:
                raise ValueError("give width and layers, or `from: MODEL` to start from weights")
            if self.revision is not None or self.carry != Carry():
                raise ValueError("revision and carry apply only together with `from`")
            if self.experts and self.experts.active == 1 and self.experts.renormalize:
                raise ValueError(
                    "one active expert needs experts.renormalize: false, or its weight is always 1 "
                    "and the router learns nothing"
                )
            if self.shape(vocab_size=1).has_idle_scaling:
                raise ValueError(IDLE_SCALING)
        return self

    @property
    def is_local(self) -> bool:
        """Whether `from` is a folder, and no hub id."""
        return self.from_ is not None and Path(self.from_).is_absolute()

    def stated(self) -> dict[str, Any]:
        """The keys of `Shape` that this section gives."""
        given = {key: getattr(self, key) for key in Shape.model_fields}
        return {k: None if v == "none" else v for k, v in given.items() if v is not None}

    def shape(self, vocab_size: int | None = None) -> Shape:
        """The stated shape with its defaults. `vocab_size` stands in where none is stated."""
        stated: dict[str, Any] = {"vocab_size": vocab_size} | self.stated()
        width = stated["width"]
        heads = stated.get("heads", max(1, width // 64))
        if "head_dim" not in stated and width % heads:
            raise ValueError(f"heads ({heads}) must divide width ({width}), or give head_dim")
        ffn = 128 * math.ceil(8 * width / 3 / 128)
        defaults = {"heads": heads, "kv_heads": heads, "head_dim": width // heads, "ffn": ffn}
        return Shape(**defaults | stated)


WRITTEN_OUT = [key for key in Shape.model_fields if _NEW not in Model.model_fields[key].metadata]
"""The keys that a saved recipe always has. It has the others where they depart from Llama."""
