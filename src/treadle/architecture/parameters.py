"""What is known of one parameter. All else asks this, and never looks at a name."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self


@dataclass(frozen=True)
class ParameterSpec:
    module: str
    """Hugging Face's name for its module: within the block, if it has a `layer`."""
    size: tuple[int, ...]
    kind: Literal["matrices", "embedding", "head", "norms", "biases", "routers"]
    """As `optimizer.decayed` names them. `matrices` are those of the blocks."""
    attribute: str = "weight"
    layer: int | None = None
    start: Literal["normal", "ones", "zeros", "adapter"] = "normal"
    writes_residual: Literal["attention", "mlp"] | None = None
    """The branch whose output it makes. Such matrices start smaller."""
    split_dim: int | None = None
    """The dimension that tensor parallelism splits, or None if every rank has all of it."""
    is_rotated: bool = False
    """Whether its rows are heads that RoPE turns. Formats differ in which rows they pair."""
    fused_with: tuple[str, ...] = ()
    """The modules, itself among them, that other trainers stack into one matrix, in their order."""
    is_per_expert: bool = False
    """Whether its first dimension counts experts, each of which has a matrix or vector."""

    @property
    def path(self) -> str:
        """Of its module, from the model's root."""
        return self.module if self.layer is None else f"model.layers.{self.layer}.{self.module}"

    @property
    def name(self) -> str:
        return f"{self.path}.{self.attribute}"

    @property
    def values(self) -> int:
        return math.prod(self.size)

    def bias(self) -> Self:
        """Of a linear layer with this weight."""
        split_dim = 0 if self.split_dim == 0 else None
        bias = replace(self, size=self.size[:-1], kind="biases", attribute="bias")
        return replace(bias, start="zeros", split_dim=split_dim)

    def lora_factors(self, rank: int) -> tuple[Self, Self]:
        """The two thin matrices whose product is added to this one. The inner one comes first."""
        *experts, outputs, inputs = self.size
        return (
            replace(self, size=(*experts, rank, inputs), attribute="lora_a", start="adapter"),
            replace(self, size=(*experts, outputs, rank), attribute="lora_b", start="zeros"),
        )

    def lora_rows(self, count: int) -> Self:
        """What is added to a few rows of this embedding or head."""
        size = (count, self.size[1])
        return replace(self, size=size, kind="embedding", attribute="lora_rows", start="zeros")


def stacked(
    specs: Iterable[ParameterSpec], name: Callable[[ParameterSpec], str]
) -> dict[str, list[ParameterSpec]]:
    """The parameters that a format stores under each `name`, one's rows after the other's."""
    tensors: dict[str, list[ParameterSpec]] = {}
    for spec in specs:
        tensors.setdefault(name(spec), []).append(spec)
    return tensors


def stacked_size(specs: Sequence[ParameterSpec]) -> tuple[int, ...]:
    return (sum(spec.size[0] for spec in specs), *specs[0].size[1:])
