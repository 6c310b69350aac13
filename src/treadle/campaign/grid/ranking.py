"""Ranking the settings of one size and horizon, and how far the winner can be trusted."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from treadle.campaign.grid.space import Losses, Space, is_number, short_key

NOISE_ERRORS = 2.0
"""A lead of fewer standard errors than this is within seed noise."""


@dataclass(frozen=True)
class Standing:
    """One setting's results at one horizon."""

    setting: int
    losses: dict[int, float]
    """By seed."""
    complete: bool
    """Every seed has ended."""

    @property
    def mean(self) -> float:
        """The mean over seeds: infinite if any diverged."""
        return math.fsum(self.losses.values()) / len(self.losses)

    @property
    def spread(self) -> float | None:
        """The sample standard deviation."""
        mean = self.mean
        if len(self.losses) < 2 or math.isinf(mean):
            return None
        if len(set(self.losses.values())) == 1:  # Their mean may be rounded.
            return 0.0
        squares = math.fsum((loss - mean) ** 2 for loss in self.losses.values())
        return math.sqrt(squares / (len(self.losses) - 1))


def rank(
    space: Space, losses: Losses, horizon: int, settings: Iterable[int] | None = None
) -> list[Standing]:
    """The settings' standings, best first. Those that lack a seed follow the others."""
    standings = []
    for setting in range(len(space.settings)) if settings is None else settings:
        ended = {p.seed: losses[p] for p in space.replicas(setting, horizon) if p in losses}
        if ended:
            standings.append(Standing(setting, ended, len(ended) == len(space.seeds)))
    return sorted(
        standings,
        key=lambda s: (math.isinf(s.mean), not s.complete, s.mean, space.tie_break(s.setting)),
    )


Rankings = dict[tuple[str | None, int], list[Standing]]
"""By arm and horizon."""


def rank_all(space: Space, losses: Losses) -> Rankings:
    return {
        (size, horizon): rank(space, losses, horizon, settings)
        for size, settings in space.arms.items()
        for horizon in range(len(space.horizons))
    }


def leader(ranking: Sequence[Standing]) -> Standing | None:
    return next((s for s in ranking[:1] if s.complete and math.isfinite(s.mean)), None)


def pooled_spread(standings: Iterable[Standing]) -> float | None:
    """The standard deviation between seeds, over several settings."""
    known = [(len(s.losses) - 1, spread) for s in standings if (spread := s.spread) is not None]
    if not known:
        return None
    return math.sqrt(sum(n * spread**2 for n, spread in known) / sum(n for n, _ in known))


def paired_spread(standings: Sequence[Standing]) -> float | None:
    """The spread, less what a seed does to all settings alike. They must share their seeds."""
    if len(standings) < 2 or len(seeds := standings[0].losses) < 2:
        return pooled_spread(standings)
    offsets = [[s.losses[seed] - s.mean for s in standings] for seed in seeds]
    return math.sqrt(math.fsum(map(statistics.variance, offsets)) / (len(seeds) - 1))


@dataclass(frozen=True)
class Winner:
    horizon: float
    settings: dict[str, Any]
    score: float
    """The metric's mean over seeds."""
    spread: float | None
    runner_up: dict[str, Any] | None
    lead: float | None
    within_noise: bool | None
    """None if there is no runner-up, or no two seeds that differ."""
    on_edge: dict[str, str]
    """The keys whose winning value is the `lowest`, `highest` or `only` one tried here."""
    size: str | None
    """None where all settings compete."""
    parameters: int | None
    flops: int | None

    def place_in(self, space: Space) -> tuple[int, int]:
        """The positions of its setting and its horizon."""
        return space.settings.index(self.settings), space.horizons.index(self.horizon)

    def caveats(self) -> list[str]:
        edges = [f"{side} {short_key(key, self.settings)}" for key, side in self.on_edge.items()]
        notes = [f"edge of the grid: {', '.join(edges)}"] if edges else []
        if self.within_noise:
            return ["within seed noise", *notes]
        if self.spread is None:
            return ["one seed: noise unknown", *notes]
        is_untested = self.spread == 0 and self.within_noise is None
        return ["all seeds alike: noise unknown", *notes] if is_untested else notes


def find_winner(
    space: Space, ranking: Sequence[Standing], horizon: int, size: str | None = None
) -> Winner | None:
    best = leader(ranking)
    if best is None:
        return None
    second = next((s for s in ranking[1:2] if math.isfinite(s.mean)), None)
    within_noise = None
    if second and (noise := pooled_spread([best, second])):
        error = noise * math.sqrt(1 / len(best.losses) + 1 / len(second.losses))
        within_noise = second.mean - best.mean <= NOISE_ERRORS * error
    cell = space.cells[best.setting][horizon]
    return Winner(
        horizon=space.horizons[horizon],
        settings=space.settings[best.setting],
        score=space.metric.value(best.mean),
        spread=best.spread,
        runner_up=space.settings[second.setting] if second else None,
        lead=second.mean - best.mean if second else None,
        within_noise=within_noise,
        on_edge=_edges(space, ranking, size),
        size=size,
        parameters=cell.parameters,
        flops=cell.flops,
    )


def _edges(space: Space, ranking: Sequence[Standing], size: str | None) -> dict[str, str]:
    edges = {}
    for key in space.tuned_keys:
        values = space.values(key, size)
        if len(values) > 1 and all(map(is_number, values)):
            tried = [space.settings[standing.setting][key] for standing in ranking]
            if min(tried) == max(tried):
                edges[key] = "only"
            elif tried[0] in (min(tried), max(tried)):
                edges[key] = "lowest" if tried[0] == min(tried) else "highest"
    return edges
