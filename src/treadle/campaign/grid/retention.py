"""Which checkpoints a campaign no longer needs."""

from collections.abc import Iterator

from treadle.campaign.grid.definition import Retention
from treadle.campaign.grid.policies import Decision
from treadle.campaign.grid.progress import Progress
from treadle.campaign.grid.ranking import leader, rank_all
from treadle.campaign.grid.space import Point


def expendable(
    progress: Progress, decision: Decision, retention: Retention
) -> Iterator[tuple[Point, int, str]]:
    """Each as its run, its step and the reason."""
    if retention == "all":
        return
    needed = set(_future_parents(progress, decision, retention))
    may_win = set(_possible_winners(progress, decision))
    for point, steps in progress.checkpoints.items():
        if (point.setting, point.horizon) not in may_win:
            for step in sorted(step for step in steps if (point, step) not in needed):
                yield point, step, "not a winner's, and no run will continue from it"


def _future_parents(
    progress: Progress, decision: Decision, retention: Retention
) -> Iterator[tuple[Point, int]]:
    space = progress.space
    for horizon, contenders in decision.contenders.items():
        if horizon in decision.decided:
            continue
        # The horizon beyond the last stands for one that the user adds later.
        everyone = retention == "latest" and horizon == len(space.horizons)
        for setting in range(len(space.settings)) if everyone else contenders:
            for point in space.replicas(setting, horizon):
                if point not in progress.losses and (parent := progress.parent(point)):
                    yield parent


def _possible_winners(progress: Progress, decision: Decision) -> Iterator[tuple[int, int]]:
    for (_, horizon), ranking in rank_all(progress.space, progress.losses).items():
        best = leader(ranking)
        for standing in ranking:
            if standing is best or not (standing.complete or horizon in decision.decided):
                yield standing.setting, horizon
