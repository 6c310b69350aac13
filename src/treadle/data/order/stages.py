"""What each step of a run reads: which rows, how long they are, and from which mixture."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction

from treadle.errors import RecipeError
from treadle.recipe.schema import Recipe
from treadle.recipe.stages import Stage


@dataclass(frozen=True)
class Reading:
    """What the steps read from `first_step` on, until the next stage."""

    first_step: int
    batch_size: int
    seq_len: int
    weights: Mapping[str, float] | None
    """As a recipe states them. None mixes the sources by size."""

    @classmethod
    def before_stages(cls, recipe: Recipe) -> "Reading":
        return cls(1, recipe.train.batch_size, recipe.data.seq_len, recipe.data.weights)

    @property
    def tokens_per_step(self) -> int:
        return self.batch_size * self.seq_len

    @property
    def size(self) -> str:
        """Of a batch, as in `64x4096`."""
        return f"{self.batch_size}x{self.seq_len}"

    def changed_by(self, stage: Stage, first_step: int) -> "Reading":
        weights = {**(self.weights or {}), **stage.weights} if stage.weights else self.weights
        batch_size, seq_len = stage.batch_size or self.batch_size, stage.seq_len or self.seq_len
        return Reading(first_step, batch_size, seq_len, weights)


class Stages:
    """A recipe's stages, placed in a run of `steps`. The first update is step 1."""

    def __init__(self, recipe: Recipe, steps: int) -> None:
        self.steps, self._listed = steps, recipe.stages
        self.before = Reading.before_stages(recipe)
        placed = ((self._first_step(stage), stage) for stage in recipe.stages)
        # A change on resume comes before a stated stage of the same step.
        self.placed = sorted(placed, key=lambda each: (each[0], not each[1].recorded))
        readings = {1: (reading := self.before)}
        for step, stage in self.placed:
            readings[step] = reading = reading.changed_by(stage, step)
        self.readings = [each for step, each in readings.items() if step <= max(steps, 1)]

    def number(self, step: int) -> int:
        """The place of a step's reading in `readings`."""
        return bisect_right(self.readings, max(step, 1), key=lambda each: each.first_step) - 1

    def at(self, step: int) -> Reading:
        return self.readings[self.number(step)]

    def rows(self, step: int, offset: int = 0) -> range:
        """The numbers of a step's rows, in a stream of which step 1 reads row `offset` first."""
        first = offset + self.total(step - 1, lambda reading: reading.batch_size)
        return range(first, first + self.at(step).batch_size)

    def tokens(self, step: int) -> int:
        """Those of the steps up to this one. For examples it is an upper bound."""
        return self.total(step, lambda reading: reading.tokens_per_step)

    def flops(self, step: int, per_token: Callable[[int], int]) -> int:
        """Those of the steps up to this one. `per_token` takes a sequence length."""
        return self.total(step, lambda each: each.tokens_per_step * per_token(each.seq_len))

    def total(self, step: int, per_step: Callable[[Reading], int]) -> int:
        """A sum over the steps up to this one."""
        begun = self.readings[: self.number(step) + 1]
        ends = [*(reading.first_step for reading in begun[1:]), step + 1]
        pairs = zip(begun, ends, strict=True)
        return sum(per_step(reading) * (end - reading.first_step) for reading, end in pairs)

    def longest_row(self, step: int) -> int:
        """In the steps up to this one."""
        return max(reading.seq_len for reading in self.readings[: self.number(step) + 1])

    def stated_until(self, step: int) -> list[tuple[int, Stage]]:
        """The user's own stages that have begun by `step`, however their start was written."""
        return [
            (first, stage.model_copy(update={"from_": None, "from_step": first}))
            for first, stage in self.placed
            if first <= step and not stage.recorded
        ]

    def check(self) -> None:
        """Refuse stages that a run of this length would not take as they are written."""
        previous = 0
        for number, stage in enumerate(self._listed):
            first = self._first_step(stage)
            if stage.recorded or first > self.steps:
                continue
            if first <= previous:
                raise RecipeError(
                    f"stages.{number} begins at step {first} of {self.steps}, which leaves no "
                    "step to the stage before it."
                )
            previous = first
        for reading in self.readings:
            if reading.weights and not any(reading.weights.values()):
                raise RecipeError(
                    f"stages: from step {reading.first_step}, every source has weight 0."
                )

    def _first_step(self, stage: Stage) -> int:
        return stage.from_step or math.floor(Fraction(str(stage.from_)) * self.steps) + 1


def readings_of(recipe: Recipe, steps: int | None = None) -> list[Reading]:
    """Those of a run of `steps`. Without them, those of a very long run."""
    return Stages(recipe, steps or 2**63).readings


def steps_to_reach(total: Callable[[int], int], amount: Fraction) -> int:
    """The first number of steps whose `total` is at least `amount`. A step adds one or more."""
    return bisect_left(range(min(math.ceil(amount), 2**62)), math.ceil(amount), key=total)


def nearest_steps(total: Callable[[int], int], amount: Fraction) -> int:
    """The number of steps whose `total` is nearest to `amount`; of two, the greater."""
    steps = steps_to_reach(total, amount)
    return steps - 1 if steps and amount - total(steps - 1) < total(steps) - amount else steps
