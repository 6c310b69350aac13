"""The section that says what is minimised."""

from typing import Annotated, Literal

from treadle.sections.fields import Section
from treadle.sections.marks import Added


class Objective(Section):
    """What is minimised."""

    name: Annotated[Literal["next_token"], Added(2, before="next_token")] = "next_token"
    """`next_token` is the cross-entropy of the target tokens."""
