"""The section that says what is minimised."""

from typing import Annotated, Literal

from treadle.sections.choices import Choice, PluginName
from treadle.sections.marks import Added


class Objective(Choice):
    """What is minimised."""

    name: Annotated[Literal["next_token"] | PluginName, Added(2, before="next_token")] = (
        "next_token"
    )
    """`next_token` is the cross-entropy of the target tokens. A [plug-in's](plugins.md) objective
    brings keys of its own."""
