"""The sections that transform the model or spread it over devices."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from treadle.sections.fields import (
    Auto,
    Count,
    CountOrZero,
    Positive,
    Seconds,
    Section,
    Share,
)
from treadle.sections.marks import Added, Role


def _regular_expression(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from error
    return pattern


LayerPattern = Annotated[str, Field(max_length=1000), AfterValidator(_regular_expression)]


class Parallel(Section):
    """The [layout over devices](parallel.md). It never changes the result."""

    replicate: Count | Auto = "auto"
    """Groups that each hold the whole model."""
    shard: Count | Auto = "auto"
    """Devices over which FSDP2 splits weights, gradients and moments."""
    tensor: Count = 1
    """Devices that split each matrix, the sequence between blocks, the vocabulary and the loss."""
    context: Annotated[Count, Added(2, before=1)] = 1
    """Devices that split each row's tokens, and its heads within attention. They also shard the
    weights."""
    expert: Annotated[Count, Added(2, before=1)] = 1
    """How many of the devices divide each layer's experts between them. It takes no further
    devices."""
    reshard_after_forward: bool = True
    """Free a block's gathered weights between its forward and backward pass."""
    cpu_offload: bool = False
    """Keep weights, gradients and moments in host memory, and update them there."""
    timeout: Seconds = 600.0
    """End the job, naming the rank, when one makes no progress for this long."""


class Float8Operand(Section):
    """How one operand of the products is cast. Default: as `recipe` has it."""

    granularity: Literal["tensorwise", "axiswise"] | None = None
    """One scale for the tensor, or one for each row or column."""
    dtype: Literal["e4m3", "e5m2"] | None = None
    """The float8 type."""


class Float8(Section):
    """Matrix products in float8, through torchao. Without float8 hardware they are emulated."""

    recipe: Literal["tensorwise", "rowwise", "rowwise_with_gw_hp"] = "rowwise"
    """torchao's recipe."""
    input: Float8Operand | None = None
    weight: Float8Operand | None = None
    grad_output: Float8Operand | None = None
    power_of_two_scales: bool | None = None
    """Round scales down to powers of two. Default: as `recipe` has it."""
    filter: LayerPattern = r"layers\."
    """A regular expression, searched in the names of the blocks' linear layers."""
    until: Annotated[Share, Role.TIMELINE] = 1.0
    """The part of the run after which products go back to `train.precision`."""


class Quantize(Section):
    """Few-level weights in the blocks' matrices, with straight-through gradients."""

    levels: int = Field(17, ge=3, le=255)
    """An odd number of values for each scale."""
    step_factor: Positive | None = None
    """The distance between levels, over the mean magnitude of the weights. Default: 1 for three
    levels, 0.4 for 17, and near the least squared error on Gaussian weights for others."""
    scales: Literal["matrix", "row"] | Count = "matrix"
    """One scale for each matrix, for each row, or for each of n bands of rows."""
    fused: bool = False
    """Treat Q, K and V as one stacked matrix, and up and gate as another."""
    start_step: CountOrZero = 0
    """Updates made with float weights before quantization starts."""

    @model_validator(mode="after")
    def _odd(self) -> Self:
        if self.levels % 2 == 0:
            raise ValueError(f"levels must be odd, so that zero is one of them, not {self.levels}")
        return self


ROW_SCALE = 10.0
"""Of LoRA's additions to rows, which have further to go in a short run than its rate allows."""


class Lora(Section):
    """Train low-rank additions to frozen weights. `model/` and exports hold them merged."""

    rank: Count = 16
    """The rank of each addition."""
    alpha: Positive | None = None
    """Additions are scaled by `alpha` / `rank`. Default: twice the rank."""
    filter: LayerPattern = r"layers\."
    """A regular expression, searched in the names of the blocks' linear layers."""
    rows: Annotated[list[CountOrZero] | Auto, Added(2, before=[])] = "auto"
    """The ids of the tokens whose rows of the embedding and head are trained too. `auto`: new
    tokens, and those in the data that the base model was never trained on."""
    base: Annotated[Literal["auto", "fp32", "bf16", "nf4"], Added(2, before="fp32")] = "auto"
    """How the [frozen weights](lora.md) are held. `auto`: in the type that they are multiplied in.
    `nf4`: the blocks' matrices in four bits, as in QLoRA."""

    def base_in(self, precision: str) -> str:
        """What `base` comes to where matmuls are `bf16` or `fp32`."""
        return precision if self.base == "auto" else self.base

    @property
    def row_ids(self) -> list[int]:
        return [] if self.rows == "auto" else sorted(set(self.rows))

    @property
    def scale(self) -> float:
        return 2.0 if self.alpha is None else self.alpha / self.rank
