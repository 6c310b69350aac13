"""How far a campaign has come, and where each further run starts."""

from collections.abc import Iterator
from dataclasses import dataclass, field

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
        """The longest shorter run of the same setting and seed that can be continued, and where."""
        for shorter in _shorter(point):
            if step := self.branch_step(shorter):
                return shorter, step
        return None

    def startable(self, decision: Decision) -> Iterator[Point]:
        """The wanted runs that have not ended and wait for no run that they will continue."""
        open_runs = dict.fromkeys(point for point in decision.wanted if point not in self.losses)
        for point in open_runs:
            parents = (shorter for shorter in _shorter(point) if shorter in open_runs)
            if not any(self.space.cell(parent).branch_step for parent in parents):
                yield point


def _shorter(point: Point) -> Iterator[Point]:
    return (Point(point.setting, point.seed, h) for h in reversed(range(point.horizon)))
