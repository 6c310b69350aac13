"""Every run that a campaign could train: settings x seeds x horizons."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

from treadle.campaign.grid.definition import RATE_KEY
from treadle.campaign.grid.metric import Metric
from treadle.recipe.overrides import flatten


class Point(NamedTuple):
    """One run. `setting` and `horizon` are positions in the space's lists."""

    setting: int
    seed: int
    horizon: int


Losses = Mapping[Point, float]
"""The metric of the runs that have ended, as a cost. It is infinite for those that diverged."""


@dataclass(frozen=True)
class Cell:
    """What the seeds of one setting share at one horizon."""

    identity: str
    steps: int
    tokens_per_step: int
    """At the first step."""
    shared_steps: int
    """How many updates a longer run repeats exactly; 0 if it has to start from scratch."""
    branch_step: int
    """The one of them that is saved for it."""
    checkpoint_gib: float
    model_gib: float
    carried_steps: int = 0
    """Those of `steps` that `model.carry.step` takes over from outside the campaign."""
    stages: list[list[int]] = field(default_factory=list)
    """The first step of each stage, and its tokens per step."""
    forks: dict[str, int] = field(default_factory=dict)
    """Steps up to which another setting does the same, each by a hash of what it does so far."""
    parameters: int | None = None
    flops: int | None = None
    """Of the run as if trained from scratch. A grid of the first edition records neither."""

    def tokens_after(self, step: int) -> int:
        starts = [[1, self.tokens_per_step], *self.stages, [self.steps + 1, 0]]
        return sum(
            max(end - max(first, step + 1), 0) * tokens
            for (first, tokens), (end, _) in itertools.pairwise(starts)
        )


@dataclass(frozen=True)
class Space:
    grid: dict[str, list[Any]]
    seeds: list[int]
    unit: str
    horizons: list[float]
    cells: list[list[Cell]]
    """By setting, then horizon."""
    metric: Metric = field(default_factory=Metric)
    sizes: dict[str, list[int]] = field(default_factory=dict)
    """The settings of each size of model, smallest first. Empty if sizes compete."""

    @cached_property
    def settings(self) -> list[dict[str, Any]]:
        return combinations(self.grid)

    @property
    def has_sizes(self) -> bool:
        return len(self.sizes) > 1

    @cached_property
    def arms(self) -> dict[str | None, list[int]]:
        """The settings that compete with each other: those of each size, or all under None."""
        if self.has_sizes:
            return dict(self.sizes.items())
        return {None: list(range(len(self.settings)))}

    @cached_property
    def tuned_keys(self) -> list[str]:
        """The keys that differ between competing settings, and so do not just set the size."""
        return [key for key in self.grid if any(len(self.values(key, a)) > 1 for a in self.arms)]

    def values(self, key: str, size: str | None) -> list[Any]:
        """Those that a key takes within one arm."""
        taken = {json.dumps(self.settings[setting][key]) for setting in self.arms[size]}
        return [value for value in self.grid[key] if json.dumps(value) in taken]

    def cell(self, point: Point) -> Cell:
        return self.cells[point.setting][point.horizon]

    @cached_property
    def sharing(self) -> dict[str, list[tuple[int, int]]]:
        """For each fork, the settings and horizons that have it."""
        found: dict[str, list[tuple[int, int]]] = {}
        for setting, row in enumerate(self.cells):
            for horizon, cell in enumerate(row):
                for fork in cell.forks:
                    found.setdefault(fork, []).append((setting, horizon))
        return found

    def points(self) -> Iterator[Point]:
        for horizon in range(len(self.horizons)):
            for setting in range(len(self.settings)):
                yield from self.replicas(setting, horizon)

    def replicas(self, setting: int, horizon: int) -> list[Point]:
        return [Point(setting, seed, horizon) for seed in self.seeds]

    def tokens(self, point: Point, start_step: int = 0) -> int:
        cell = self.cell(point)
        return cell.tokens_after(max(start_step, cell.carried_steps))

    def full_tokens(self) -> int:
        """The cost of the whole grid from scratch."""
        return sum(map(self.tokens, self.points()))

    def learning_rate(self, setting: int) -> float:
        return float(self.settings[setting].get(RATE_KEY) or 0)

    def tie_break(self, setting: int) -> tuple[float, ...]:
        """Sort keys for equal losses: the learning rate, then the value of each key in turn."""
        return self._tie_breaks[setting]

    @cached_property
    def _tie_breaks(self) -> list[tuple[float, ...]]:
        axes = [
            values if all(map(is_number, values)) else range(len(values))
            for values in self.grid.values()
        ]
        return [(self.learning_rate(i), *order) for i, order in enumerate(itertools.product(*axes))]

    def describe(self, point: Point) -> str:
        parts = (
            describe_settings(self.settings[point.setting]),
            f"seed {point.seed}",
            f"horizon {self.horizons[point.horizon]}",
        )
        return ", ".join(filter(None, parts))

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        cells = [[Cell(**cell) for cell in row] for row in stored["cells"]]
        return cls(**{**stored, "cells": cells, "metric": Metric(**stored.get("metric", {}))})


def combinations(grid: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def value_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def value_label(value: Any, among: Iterable[Any]) -> str:
    """A value for a reader. Of a section, the keys that tell it from the other sections `among`."""
    if not isinstance(value, dict) or not value:
        return value_text(value)
    own, others = flatten(value), [flatten(other) for other in among if isinstance(other, dict)]
    telling = {key: v for key, v in own.items() if any(other.get(key) != v for other in others)}
    return describe_settings(telling or own)


def describe_settings(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={value_text(value)}" for key, value in settings.items())


def short_key(key: str, keys: Iterable[str]) -> str:
    """`lr` for `optimizer.lr`, unless another of `keys` ends alike."""
    last = key.rpartition(".")[2]
    return last if sum(other.rpartition(".")[2] == last for other in keys) == 1 else key


def setting_cells(settings: Mapping[str, Any]) -> list[Any]:
    """The values, for a row of a table."""
    return [value if is_number(value) else value_text(value) for value in settings.values()]
