"""Two campaigns side by side, seed by seed: the same seed means the same start and data order."""

import math
import statistics
from dataclasses import dataclass
from typing import Any

from treadle.campaign.grid.policies import Policy
from treadle.campaign.grid.progress import Progress
from treadle.campaign.grid.ranking import NOISE_ERRORS, leader, rank
from treadle.campaign.grid.space import Point, Space
from treadle.errors import InputError
from treadle.files import json_sha256


@dataclass(frozen=True)
class Pair:
    size: str | None
    horizon: float
    kind: str
    """`same settings`, or `winners` for each campaign's own best."""
    seed: int
    settings: tuple[dict[str, Any], dict[str, Any]]
    losses: tuple[float, float]

    @property
    def difference(self) -> float:
        """The difference in cost: negative if the first campaign did better."""
        return self.losses[0] - self.losses[1]


@dataclass(frozen=True)
class PairedScore:
    size: str | None
    horizon: float
    kind: str
    pairs: int
    first_wins: int
    difference: float
    """The mean over seeds."""
    error: float | None
    """Its standard error. Pairs that share a seed are not independent, and count as one."""

    @property
    def within_noise(self) -> bool | None:
        return None if self.error is None else abs(self.difference) <= NOISE_ERRORS * self.error


def pair_runs(first: tuple[Progress, Policy], second: tuple[Progress, Policy]) -> list[Pair]:
    """The pairs of runs to compare, less those that diverged on either side."""
    (ours, our_policy), (theirs, their_policy) = first, second
    a, b = ours.space, theirs.space
    horizons = [horizon for horizon in a.horizons if a.unit == b.unit and horizon in b.horizons]
    seeds = [seed for seed in a.seeds if seed in b.seeds]
    if not (horizons and seeds):
        raise InputError("The campaigns share no horizon or no seed, so no runs can be paired.")
    their_settings = {json_sha256(settings): i for i, settings in enumerate(b.settings)}
    keys = list(map(json_sha256, a.settings))
    alike = [
        (size, "same settings", setting, their_settings[keys[setting]])
        for size, settings in a.arms.items()
        for setting in settings
        if keys[setting] in their_settings
    ]
    decided = (
        our_policy.decide(a, ours.losses).decided_by_size,
        their_policy.decide(b, theirs.losses).decided_by_size,
    )
    pairs = []
    for horizon in horizons:
        i, j = a.horizons.index(horizon), b.horizons.index(horizon)
        winners = []
        for arm, their_arm in _matching_arms(a, b):
            best = leader(rank(a, ours.losses, i, a.arms[arm]))
            their_best = leader(rank(b, theirs.losses, j, b.arms[their_arm]))
            if best and their_best and i in decided[0][arm] and j in decided[1][their_arm]:
                winners.append((arm or their_arm, "winners", best.setting, their_best.setting))
        for size, kind, x, y in (*winners, *alike):
            for seed in seeds:
                own = ours.losses.get(Point(x, seed, i), math.inf)
                other = theirs.losses.get(Point(y, seed, j), math.inf)
                if math.isfinite(own + other):
                    settings = (a.settings[x], b.settings[y])
                    pairs.append(Pair(size, horizon, kind, seed, settings, (own, other)))
    return pairs


def _matching_arms(a: Space, b: Space) -> list[tuple[str | None, str | None]]:
    """Where either campaign has several sizes, a winner meets only the winner of its own size."""
    if not (a.has_sizes or b.has_sizes):
        return [(None, None)]
    shared = (size for size in a.sizes if size in b.sizes)
    return [(size if a.has_sizes else None, size if b.has_sizes else None) for size in shared]


def verdicts(pairs: list[Pair]) -> list[PairedScore]:
    groups: dict[tuple[str | None, float, str], dict[int, list[float]]] = {}
    for pair in pairs:
        by_seed = groups.setdefault((pair.size, pair.horizon, pair.kind), {})
        by_seed.setdefault(pair.seed, []).append(pair.difference)
    result = []
    for (size, horizon, kind), by_seed in groups.items():
        means = [statistics.fmean(differences) for differences in by_seed.values()]
        error = statistics.stdev(means) / math.sqrt(len(means)) if len(means) > 1 else None
        wins = [difference < 0 for differences in by_seed.values() for difference in differences]
        result.append(
            PairedScore(size, horizon, kind, len(wins), sum(wins), statistics.fmean(means), error)
        )
    return result
