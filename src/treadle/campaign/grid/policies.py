"""From the results so far to the runs that a campaign wants.

A policy keeps no state. It walks the horizons from the shortest and looks only at the runs that
it asks for, so its choices depend neither on the order in which runs end nor on a restart. Each
size of model has a walk of its own.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from treadle.campaign.grid.definition import RATE_KEY, PolicyName, Race
from treadle.campaign.grid.ranking import Standing, leader, paired_spread, rank
from treadle.campaign.grid.space import Losses, Point, Space


@dataclass
class Decision:
    wanted: list[Point] = field(default_factory=list)
    """The runs asked for so far, ended or not, in the order in which they should start."""
    decided: list[int] = field(default_factory=list)
    """The horizons that will ask for no further run and have all their results."""
    contenders: dict[int, list[int]] = field(default_factory=dict)
    """By horizon, and for one beyond the last: the settings that have not been dropped."""
    decided_by_size: dict[str | None, list[int]] = field(default_factory=dict)
    """`decided` for each of the space's arms alone."""


@dataclass(frozen=True)
class Policy:
    name: PolicyName
    race: Race

    def decide(self, space: Space, losses: Losses) -> Decision:
        walks = {size: self._walk(space, losses, arm) for size, arm in space.arms.items()}
        each, horizons = walks.values(), range(len(space.horizons))
        return Decision(
            wanted=sorted((p for walk in each for p in walk.wanted), key=lambda p: p.horizon),
            decided=[h for h in horizons if all(h in walk.decided for walk in each)],
            contenders={
                h: sorted(setting for walk in each for setting in walk.contenders[h])
                for h in (*horizons, len(horizons))
            },
            decided_by_size={size: walk.decided for size, walk in walks.items()},
        )

    def _walk(self, space: Space, losses: Losses, alive: list[int]) -> Decision:
        decision = Decision()
        waiting = False
        for horizon in range(len(space.horizons)):
            decision.contenders[horizon] = alive
            if waiting:
                continue
            round_ = _HorizonRound(space, losses, horizon, alive)
            survivors = self._race(round_) if self.name == "race" else self._all_seeds(round_)
            decision.wanted += round_.asked
            if survivors is not None:
                decision.decided.append(horizon)
                alive = survivors
            waiting = survivors is None and self.name != "full"
        decision.contenders[len(space.horizons)] = alive
        return decision

    def _all_seeds(self, round_: "_HorizonRound") -> list[int] | None:
        ranking = round_.run(round_.entrants, round_.space.seeds)
        if ranking is None:
            return None
        if self.name == "full":
            return round_.entrants
        return _under_ceiling(round_.space, round_.entrants, leader(ranking))

    def _race(self, round_: "_HorizonRound") -> list[int] | None:
        space, seeds = round_.space, round_.space.seeds
        if round_.run(round_.entrants, seeds[:1]) is None:
            return None
        first = {s: round_.losses[Point(s, seeds[0], round_.horizon)] for s in round_.entrants}
        finite = [setting for setting in round_.entrants if math.isfinite(first[setting])]
        order = sorted(finite, key=lambda setting: (first[setting], space.tie_break(setting)))

        # Contenders get the other seeds. What those show may call for more contenders: the seeds
        # differ by more than the margin allowed for, or every contender diverged on one of them.
        count, ranking = 0, list[Standing]()
        while count < len(order):
            sound = [standing for standing in ranking if math.isfinite(standing.mean)]
            margin = max(self.race.margin, self.race.noise_margin * (paired_spread(sound) or 0))
            best = min((first[s.setting] for s in sound), default=first[order[count]])
            within = sum(first[setting] <= best + margin for setting in order)
            if within <= count:
                break
            # It takes two settings to tell noise from what a seed does to all of them.
            count = count + 1 if len(sound) == 1 else within
            if (result := round_.run(order[:count], seeds)) is None:
                return None
            ranking = result

        winner = leader(ranking)
        if winner is None:
            return []
        places = math.ceil(self.race.keep_fraction * len(round_.entrants))
        kept = sorted({winner.setting, *order[: max(self.race.keep_at_least, places)]})
        if self.race.lr_ceiling and RATE_KEY in space.grid:
            return _under_ceiling(space, kept, winner)
        return kept


@dataclass
class _HorizonRound:
    """One horizon's runs."""

    space: Space
    losses: Losses
    horizon: int
    entrants: list[int]
    asked: dict[Point, None] = field(default_factory=dict)

    def run(self, settings: list[int], seeds: Iterable[int]) -> list[Standing] | None:
        """Ask for these runs. The settings' ranking, once all of them have ended."""
        points = [Point(setting, seed, self.horizon) for setting in settings for seed in seeds]
        self.asked |= dict.fromkeys(points)
        if any(point not in self.losses for point in points):
            return None
        return rank(self.space, {p: self.losses[p] for p in points}, self.horizon, settings)


def _under_ceiling(space: Space, settings: list[int], winner: Standing | None) -> list[int]:
    if winner is None:
        return []
    return [
        setting
        for setting in settings
        if space.learning_rate(setting) <= space.learning_rate(winner.setting)
    ]
