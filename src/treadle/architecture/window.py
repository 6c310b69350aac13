"""Which layers attend only to the latest tokens."""

from collections.abc import Sequence

from pydantic import Field

from treadle.sections.fields import Count, Positive, Section


class Window(Section):
    """Sliding-window attention. On `from`, give `size`; the other keys default to that model's."""

    size: Count
    """How many tokens a query sees, itself among them."""
    pattern: str = Field("S", pattern="^[SL]*S[SL]*$")
    """A letter for each layer, repeated as often as needed: `S` slides, and `L` sees all earlier
    tokens. Gemma 3 has `SSSSSL`."""
    rope_theta: Positive | None = None
    """If given, the sliding layers turn by this, and without `rope_scaling`."""


def letter_at(pattern: str, layer: int) -> str:
    return pattern[layer % len(pattern)]


def shortest_pattern(letters: Sequence[str]) -> str:
    whole = "".join(letters)
    starts = (whole[:length] for length in range(1, len(whole) + 1))
    return next(start for start in starts if (start * len(whole)).startswith(whole))
