"""Which layers have a mixture of experts in place of one MLP."""

from typing import Self

from pydantic import Field, model_validator

from treadle.sections.fields import Count, Section

MOST_EXPERTS = 4096


class Experts(Section):
    """A [mixture of experts](experts.md): many MLPs of the size `ffn`, of which a router picks a
    few for each token."""

    count: Count = Field(ge=2, le=MOST_EXPERTS)
    """How many a layer has."""
    active: Count
    """How many of them each token goes through."""
    renormalize: bool = True
    """Scale the chosen experts' probabilities so that they sum to 1."""
    router_bias: bool = False
    """A trained bias on the router's logits."""
    pattern: str = Field("E", pattern="^[DE]*E[DE]*$")
    """A letter for each layer, repeated as often as needed: `E` has experts, and `D` is dense."""
    dense_ffn: Count | None = None
    """The hidden size of the dense layers' MLP. Default: `active` times `ffn`."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.active > self.count:
            raise ValueError(f"active ({self.active}) must not exceed count ({self.count})")
        if self.dense_ffn and "D" not in self.pattern:
            raise ValueError("dense_ffn has no effect without a D in pattern")
        return self
