"""What is known of one parameter. All else asks this, and never looks at a name."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self


@dataclass(frozen=True)
class ParameterSpec:
    module: str
    """Hugging Face's name for its module: within the block, if it has a `layer`."""
    size: tuple[int, ...]
    kind: Literal["matrices", "embedding", "head", "norms", "biases"]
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
        return replace(self, size=self.size[:1], kind="biases", attribute="bias", start="zeros")

    def lora_factors(self, rank: int) -> tuple[Self, Self]:
        """The two thin matrices whose product is added to this one. The inner one comes first."""
        outputs, inputs = self.size
        return (
            replace(self, size=(rank, inputs), attribute="lora_a", start="adapter"),
            replace(self, size=(outputs, rank), attribute="lora_b", start="zeros"),
        )

    def lora_rows(self, count: int) -> Self:
        """What is added to a few rows of this embedding or head."""
        size = (count, self.size[1])
        return replace(self, size=size, kind="embedding", attribute="lora_rows", start="zeros")


def norm(module: str, size: int) -> ParameterSpec:
    return ParameterSpec(module, (size,), "norms", start="ones")
