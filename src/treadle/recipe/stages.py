"""The `stages` section."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from treadle.recipe.data import Data
from treadle.sections.fields import Count, NonNegative, Section, parse_share


class Stage(Section):
    """A change to what the run reads. What a stage does not name stays as it was."""

    from_: Annotated[float | None, BeforeValidator(parse_share)] = Field(None, alias="from")
    """The part of the run's steps that comes before the stage: 0 or more, and below 1."""
    from_step: Count | None = None
    """The stage's first step, instead of `from`."""
    weights: dict[str, NonNegative] | None = Field(None, min_length=1)
    """New weights for the sources that it names."""
    seq_len: Count | None = None
    """Tokens in a row of text. Examples and validation keep `data.seq_len`."""
    batch_size: Count | None = None
    """Sequences, or examples, in one update."""
    recorded: bool = False
    """Marks a stage that treadle wrote, for weights that were changed on resume."""

    @field_validator("from_")
    @classmethod
    def _a_part(cls, part: float | None) -> float | None:
        if part is not None and not 0 <= part < 1:
            raise ValueError("give a part of the run below 1, or a step as from_step")
        return part

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if (self.from_ is None) == (self.from_step is None):
            raise ValueError("give either from or from_step")
        if not self.changes:
            raise ValueError("give weights, seq_len or batch_size")
        if self.recorded and (not self.from_step or self.seq_len or self.batch_size):
            raise ValueError("a recorded stage has only from_step and weights")
        return self

    @property
    def changes(self) -> dict[str, Any]:
        return self.model_dump(include={"weights", "seq_len", "batch_size"}, exclude_none=True)


def check_stages(stages: Sequence[Stage], data: Data) -> None:
    """What can be refused before the run's length is known."""
    is_weighted = data.weights is not None
    for number, stage in enumerate(stages):
        named = (stage.weights or {}).keys()
        if unknown := sorted(named - data.sources.keys()):
            raise ValueError(
                f"stages.{number}.weights: there is no source '{unknown[0]}'; "
                f"the sources are {', '.join(data.sources)}"
            )
        if named and not is_weighted and named != data.sources.keys():
            raise ValueError(
                f"stages.{number}.weights: the sources mix by size, so a weight has nothing to "
                "compare with. Give each source a weight, in data.sources or in this stage"
            )
        is_weighted = is_weighted or bool(named)
    stated = [stage for stage in stages if not stage.recorded]
    for starts in ([s.from_ for s in stated], [s.from_step for s in stated]):
        for earlier, later in pairwise(start for start in starts if start is not None):
            if later <= earlier:
                raise ValueError(f"stages: list them in order; {later} does not follow {earlier}")
