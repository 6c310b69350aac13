"""The best learning rate of each rung, and where that leads for the target."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from treadle.campaign.grid.ranking import Standing, leader


@dataclass(frozen=True)
class BestRate:
    """At one size and length."""

    parameters: int
    factor: float
    """Among those tried."""
    between: float
    """The lowest point of a parabola through it and its neighbours, over the factor's logarithm."""


def best_rate(
    parameters: int, factors: Sequence[float], ranking: Sequence[Standing]
) -> BestRate | None:
    """None if every rate diverged. `factors` are in order, one for each setting."""
    if (best := leader(ranking)) is None:
        return None
    means = {standing.setting: standing.mean for standing in ranking}
    around = [best.setting - 1, best.setting, best.setting + 1]
    losses = [means.get(setting, np.inf) for setting in around]
    between = factor = factors[best.setting]
    if np.isfinite(losses).all() and max(losses) > best.mean:
        curve, slope, _ = np.polyfit(np.log([factors[setting] for setting in around]), losses, 2)
        between = float(np.exp(-slope / (2 * curve)))
    return BestRate(parameters, factor, between)


def factor_for(parameters: int, rates: Sequence[BestRate], factors: Sequence[float]) -> float:
    """A power law in the size, but no factor beyond those that were tried."""
    sizes, best = np.log([[rate.parameters, rate.between] for rate in rates]).T
    line = np.polyfit(sizes, best, min(len(rates) - 1, 1))
    factor = np.exp(np.polyval(line, np.log(parameters)))
    return float(np.clip(float(f"{factor:.2g}"), factors[0], factors[-1]))
