"""What each policy may cost, before anything is trained."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice

from treadle.campaign.grid.definition import RATE_KEY, PolicyName, Retention
from treadle.campaign.grid.layout import CampaignPlan
from treadle.campaign.grid.policies import Policy
from treadle.campaign.grid.progress import Progress
from treadle.campaign.grid.retention import expendable
from treadle.campaign.grid.simulation import pretend
from treadle.campaign.grid.space import Point, Space

_MOST_WAVES = 30  # Of the disk estimate, which would be slow for thousands of single jobs.


@dataclass(frozen=True)
class Cost:
    runs: int
    tokens: int
    disk_gib: float
    """The most at any time."""


def estimate(layout: CampaignPlan, jobs: int) -> dict[PolicyName, tuple[Cost, Cost]]:
    """Each policy's cost if the lowest learning rate wins by far, and if the highest just wins."""
    space = layout.space
    places = sorted(range(len(space.settings)), key=space.tie_break)
    place = {setting: index for index, setting in enumerate(places)}
    names: list[PolicyName] = ["full", "lr_ceiling", "race"]
    working = jobs * max(
        (recipe.checkpoint.keep + 1) * cells[0].checkpoint_gib
        for recipe, cells in zip(layout.recipes, space.cells, strict=True)
    )

    def cost(name: PolicyName, slope: float) -> Cost:
        policy = Policy(name, layout.campaign.race)
        return _cost(space, policy, layout.retention, lambda p: slope * place[p.setting], working)

    def bounds(name: PolicyName) -> tuple[Cost, Cost]:
        most = cost(name, -1e-12)
        least = most if name == "full" else cost(name, 1e6)
        return replace(least, disk_gib=min(least.disk_gib, most.disk_gib)), most

    return {name: bounds(name) for name in names if name != "lr_ceiling" or RATE_KEY in space.grid}


def _cost(
    space: Space,
    policy: Policy,
    retention: Retention,
    loss_of: Callable[[Point], float],
    working_gib: float,
) -> Cost:
    progress = Progress(space)
    size = 1 + sum(1 for _ in space.points()) // _MOST_WAVES
    peak = 0.0
    while True:
        decision = policy.decide(space, progress.losses)
        for point, step, _ in expendable(progress, decision, retention):
            progress.checkpoints[point].remove(step)
        stored = (
            space.cell(point).model_gib + len(steps) * space.cell(point).checkpoint_gib
            for point, steps in progress.checkpoints.items()
        )
        peak = max(peak, sum(stored))
        if not (wave := list(islice(progress.startable(decision), size))):
            return Cost(len(progress.losses), sum(progress.tokens.values()), peak + working_gib)
        for point in wave:
            pretend(progress, point, loss_of(point))
