"""How a layer's rotary positions turn."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import model_validator

from treadle.sections.fields import Count, Positive, Section
from treadle.sections.marks import Added

SCALING_KEYS = {
    "llama3": ("factor", "original_context", "low_freq_factor", "high_freq_factor"),
    "linear": ("factor",),
    "yarn": (
        *("factor", "original_context", "attention_factor"),
        *("beta_fast", "beta_slow", "truncate"),
    ),
    "longrope": ("factor", "original_context", "attention_factor", "short_factor", "long_factor"),
}


class RopeScaling(Section):
    """Stretches rotary positions over a longer context."""

    name: Annotated[Literal["llama3", "linear", "yarn", "longrope"], Added(2, before="llama3")] = (
        "llama3"
    )
    """`linear` slows every frequency, `llama3` and `yarn` only the slow ones. `longrope` has a
    factor for each."""
    factor: Positive = 8.0
    """How much slower the slowest frequencies turn."""
    low_freq_factor: Positive = 1.0
    """For `llama3`: wavelengths above `original_context` / this are stretched in full."""
    high_freq_factor: Positive = 4.0
    """For `llama3`: wavelengths below `original_context` / this are left alone."""
    original_context: Count = 8192
    """The context length before stretching. For `yarn` on `from`, the default is that model's."""
    beta_fast: Annotated[Positive, Added(2, before=32.0)] = 32.0
    """For `yarn`: frequencies with more turns in `original_context` are left alone."""
    beta_slow: Annotated[Positive, Added(2, before=1.0)] = 1.0
    """For `yarn`: frequencies with fewer turns are stretched in full."""
    truncate: Annotated[bool, Added(2, before=True)] = True
    """For `yarn`: round those two bounds outwards to whole dimensions."""
    attention_factor: Annotated[Positive | None, Added(2, before=None)] = None
    """For `yarn` and `longrope`: multiplies the turned part of queries and keys. Default: what
    the method's paper derives from `factor`."""
    short_factor: Annotated[tuple[Positive, ...] | None, Added(2, before=None)] = None
    """For `longrope`: what divides each frequency in sequences of up to `original_context`."""
    long_factor: Annotated[tuple[Positive, ...] | None, Added(2, before=None)] = None
    """For `longrope`: the same in longer sequences."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for key in self.model_dump(exclude_defaults=True, exclude={"name"}):
            if key not in SCALING_KEYS[self.name]:
                raise ValueError(f"{key} has no effect with name: {self.name}")
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must exceed low_freq_factor")
        if self.beta_fast < self.beta_slow:
            raise ValueError("beta_fast must not be below beta_slow")
        if self.original_context < 2:
            raise ValueError("original_context must be 2 or more")
        return self

    @property
    def usual_magnitude(self) -> float:
        if self.name == "yarn" and self.factor > 1:
            return 1 + 0.1 * math.log(self.factor)
        if self.name == "longrope" and self.factor > 1:
            return math.sqrt(1 + math.log(self.factor) / math.log(self.original_context))
        return 1.0

    @property
    def magnitude(self) -> float:
        """Of the cosines and sines."""
        return self.attention_factor or self.usual_magnitude


@dataclass(frozen=True)
class Rope:
    size: int
    """How many of a head's dimensions turn."""
    theta: float
    scaling: RopeScaling | None
