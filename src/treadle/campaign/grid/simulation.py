"""Running a policy on losses that are looked up instead of trained."""

from collections.abc import Callable

from treadle.campaign.grid.policies import Policy
from treadle.campaign.grid.progress import Progress
from treadle.campaign.grid.space import Point, Space


def simulate(space: Space, policy: Policy, loss_of: Callable[[Point], float]) -> Progress:
    progress = Progress(space)
    while wave := list(progress.startable(policy.decide(space, progress.losses))):
        for point in wave:
            pretend(progress, point, loss_of(point))
    return progress


def pretend(progress: Progress, point: Point, loss: float) -> None:
    """Record a run as if it had been trained."""
    cell = progress.space.cell(point)
    _, start = progress.parent(point) or (None, 0)
    tokens = progress.space.tokens(point, start)
    forks = (step for step in cell.forks.values() if step > start)
    progress.add(point, loss, tokens, {cell.branch_step, cell.steps, *forks} - {0})
