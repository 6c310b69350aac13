"""Arithmetic on mixtures. A mixture is a vector of shares of the tokens, which sums to 1."""

from collections.abc import Mapping
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from treadle.console import short_count
from treadle.errors import InputError

Array = NDArray[np.float64]


def normalise(weights: Array) -> Array:
    """Each row divided by its sum."""
    shares: Array = weights / weights.sum(axis=-1, keepdims=True)
    return shares


def token_limits(sizes: Mapping[str, int], budget: int, max_epochs: float | None) -> dict[str, int]:
    """The most tokens that each source may give to a run of `budget` tokens."""
    if max_epochs is None:
        return dict.fromkeys(sizes, budget)
    epochs = Fraction(str(max_epochs))
    limits = {name: min(budget, int(size * epochs)) for name, size in sizes.items()}
    if sum(limits.values()) < budget:
        pool = sum(sizes.values())
        raise InputError(
            f"The sources hold {short_count(pool)} tokens, so a budget of {short_count(budget)} "
            f"needs {budget / max(pool, 1):.3g} epochs, and max_epochs is {max_epochs:g}. "
            "Lower the budget, raise max_epochs or add data."
        )
    return limits


def limit_shares(limits: Mapping[str, int], budget: int) -> Array:
    return np.array(list(limits.values()), dtype=np.float64) / budget


def within_caps(mixtures: Array, caps: Array) -> Array:
    """Cut each row down to `caps`, and give the excess to the other sources in proportion."""
    # The speck lets sources without weight take the excess once all the others are full.
    wanted = mixtures + 1e-30
    full = np.zeros(mixtures.shape, dtype=bool)
    while True:
        free = np.where(full, 0.0, wanted)
        left = np.maximum(1 - (full * caps).sum(axis=-1, keepdims=True), 0)
        scale = left / np.maximum(free.sum(axis=-1, keepdims=True), 1e-300)
        shares = np.where(full, caps, free * scale)
        if not (over := shares > caps).any():
            return np.where(shares < 1e-20, 0.0, shares)
        full |= over


def apportion(
    weights: Mapping[str, float], total: int, limits: Mapping[str, int] | None = None
) -> dict[str, int]:
    """Whole numbers in proportion to `weights` that sum to `total`, by largest remainder.

    `weights` are expected to respect `limits`, which here only keep rounding from passing them.
    """
    limits = limits or dict.fromkeys(weights, total)
    scale = total / sum(map(Fraction, weights.values()), Fraction())
    exact = {name: Fraction(weight) * scale for name, weight in weights.items()}
    counts = {name: min(int(share), limits[name]) for name, share in exact.items()}
    for _ in range(total - sum(counts.values())):
        with_room = (name for name in counts if counts[name] < limits[name])
        counts[max(with_room, key=lambda name: exact[name] - counts[name])] += 1
    return counts
