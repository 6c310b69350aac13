"""How far a campaign has come, and where each further run starts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from treadle.campaign.grid.policies import Decision
from treadle.campaign.grid.space import Point, Space


@dataclass
class Progress:
    """The runs that have ended, whether they were trained or looked up in a table."""

    space: Space
    losses: dict[Point, float] = field(default_factory=dict)
    tokens: dict[Point, int] = field(default_factory=dict)
    """Trained by the run itself."""
    checkpoints: dict[Point, set[int]] = field(default_factory=dict)
    """The steps that are still on disk."""

    def add(self, point: Point, loss: float, tokens: int, checkpoints: set[int]) -> None:
        self.losses[point] = loss
        self.tokens[point] = tokens
        self.checkpoints[point] = checkpoints

    def branch_step(self, point: Point) -> int:
        """The step from which a run can be continued now, or 0."""
        cell, kept = self.space.cell(point), self.checkpoints.get(point, ())
        if cell.branch_step in kept:
            return cell.branch_step
        # It may have been trained under another `branch_every`.
        return max((step for step in kept if step <= cell.shared_steps), default=0)

    def parent(self, point: Point) -> tuple[Point, int] | None:
        """The run of the same seed that has taken the most of this one's steps, and how many."""
        found = [*islice(self._shorter_parents(point), 1), *self._other_parents(point)]
        return max(found, key=lambda parent: parent[1], default=None)

    def startable(
        self,
        decision: Decision,
        first: Point | None = None,
        has_failed: Callable[[Point], bool] = lambda _: False,
    ) -> Iterator[Point]:
        """The wanted runs that have not ended and wait for no run that they will continue."""
        wanted = sorted(decision.wanted, key=lambda point: point != first)
        open_runs = dict.fromkeys(point for point in wanted if point not in self.losses)
        coming: set[tuple[str, int]] = set()  # The forks that an earlier open run will save.
        for point in open_runs:
            parents = (shorter for shorter in _shorter(point) if shorter in open_runs)
            waits = any(self.space.cell(parent).branch_step for parent in parents)
            if forks := self.space.cell(point).forks:
                _, start = self.parent(point) or (None, 0)
                ahead = {(fork, point.seed) for fork, step in forks.items() if step > start}
                waits = waits or not coming.isdisjoint(ahead)
                if not any(map(has_failed, (point, *_shorter(point)))):
                    coming |= ahead
            if not waits:
                yield point

    def _shorter_parents(self, point: Point) -> Iterator[tuple[Point, int]]:
        for shorter in _shorter(point):
            if step := self.branch_step(shorter):
                yield shorter, step

    def _other_parents(self, point: Point) -> Iterator[tuple[Point, int]]:
        """Runs of settings that differ only in later stages."""
        cells = self.space.cells[point.setting]
        cell = cells[min(point.horizon, len(cells) - 1)]  # A horizon beyond the last may be asked.
        for fork, step in cell.forks.items():
            if point.horizon == len(cells) and step > cell.shared_steps:
                continue
            for setting, horizon in self.space.sharing[fork]:
                other = Point(setting, point.seed, horizon)
                if horizon <= point.horizon and step in self.checkpoints.get(other, ()):
                    yield other, step
                    break


def _shorter(point: Point) -> Iterator[Point]:
    return (Point(point.setting, point.seed, h) for h in reversed(range(point.horizon)))
