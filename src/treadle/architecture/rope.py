"""How a layer's rotary positions turn."""

from dataclasses import dataclass
from typing import Self

from pydantic import model_validator

from treadle.sections.fields import Count, Positive, Section


class RopeScaling(Section):
    """Llama 3's stretching of the slow rotary frequencies."""

    factor: Positive = 8.0
    """How much slower the slowest frequencies turn."""
    low_freq_factor: Positive = 1.0
    """Wavelengths above `original_context` / this are stretched in full."""
    high_freq_factor: Positive = 4.0
    """Wavelengths below `original_context` / this are left alone."""
    original_context: Count = 8192
    """The context length before stretching."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must exceed low_freq_factor")
        return self


@dataclass(frozen=True)
class Rope:
    size: int
    """How many of a head's dimensions turn."""
    theta: float
    scaling: RopeScaling | None
