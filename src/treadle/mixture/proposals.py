"""Which mixtures to try, and which one to keep."""

from collections.abc import Callable

import numpy as np

from treadle.mixture.weights import Array, normalise, within_caps

Objective = Callable[[Array], Array]
_DRAWS = 20_000
_ELITE = 100
_STRENGTH_PER_SOURCE = (0.2, 2.0)
_REFINING_STRENGTHS = (30.0, 100.0, 300.0, 1000.0)


def sample_mixtures(shares: Array, count: int, rng: np.random.Generator) -> Array:
    """Dirichlet draws around the root of the natural shares, from lopsided to nearly even.

    The root is RegMix's, and gives small sources a hearing. The strength grows with the number
    of sources, so that a draw is about as sparse with 5 as with 50.
    """
    weakest, strongest = np.log(_STRENGTH_PER_SOURCE)
    strengths = len(shares) * np.exp(rng.uniform(weakest, strongest, size=(count, 1)))
    return _dirichlet(strengths * normalise(np.sqrt(shares)), rng)


def propose_round(
    objective: Objective, shares: Array, caps: Array, count: int, rng: np.random.Generator
) -> Array:
    """CLIMB's next round: mixtures picked at random among those predicted best."""
    shortlist = max(128, 8 * count)
    draws = within_caps(sample_mixtures(shares, max(_DRAWS, 20 * shortlist), rng), caps)
    return rng.choice(_best(objective, draws, shortlist), size=count, replace=False)


def choose_mixture(
    objective: Objective, tried: Array, caps: Array, rng: np.random.Generator
) -> Array:
    """The mixture within `caps` that is predicted best, found without gradients."""
    # No run vouches for more of a source than any run had.
    supported = np.minimum(caps, tried.max(axis=0))
    caps = supported if supported.sum() >= 1 else caps
    draws = np.vstack([tried, sample_mixtures(tried.mean(axis=0), _DRAWS, rng)])
    elite = _best(objective, within_caps(draws, caps), _ELITE)
    for strength in _REFINING_STRENGTHS:
        near = _dirichlet(strength * np.repeat(elite, _DRAWS // _ELITE // 4, axis=0), rng)
        elite = _best(objective, np.vstack([elite, within_caps(near, caps)]), _ELITE)
    # RegMix's mean of the best is steadier than the very best, unless it falls between two optima.
    mean = np.minimum(elite.mean(axis=0), caps)
    at_mean, at_last = objective(np.stack([mean, elite[-1]]))
    chosen: Array = mean if at_mean <= at_last else elite[0]
    return chosen


def effect_curves(objective: Objective, mixture: Array, shares: Array) -> Array:
    """The objective as each source in turn takes `shares` [sources, points] of `mixture`.

    The other sources keep their proportions.
    """
    curves = []
    for own, points in zip(np.eye(len(mixture)), shares, strict=True):
        others = normalise((mixture + 1e-12) * (1 - own))
        curves.append(objective(np.outer(points, own) + np.outer(1 - points, others)))
    return np.array(curves)


def _best(objective: Objective, mixtures: Array, count: int) -> Array:
    return mixtures[np.argsort(objective(mixtures), kind="stable")[:count]]


def _dirichlet(concentrations: Array, rng: np.random.Generator) -> Array:
    draws = normalise(rng.gamma(concentrations) + 1e-300)
    # A trace, for that source, is no different from nothing. Small sources keep their small shares.
    traces = draws < np.clip(normalise(concentrations) / 100, 1e-12, 1e-4)
    return normalise(np.where(traces, 0.0, draws))
