"""The law L = E + A / N^alpha + B / D^beta, fitted as in Hoffmann et al. 2022."""

import itertools
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]

COEFFICIENTS = 5
HUBER_DELTA = 1e-3
"""An error in the logarithm of the loss counts by its size beyond this, and not by its square."""
# Of log E, the logs of the other two terms at the runs' middle, alpha and beta.
_LOWEST = np.array([-30.0, -30.0, -30.0, 0.001, 0.001])
_HIGHEST = np.array([30.0, 30.0, 30.0, 3.0, 3.0])
_FIRST_STEPS, _FINALISTS, _LAST_STEPS = 40, 4, 1000


@dataclass(frozen=True)
class Runs:
    """Finished runs, as arrays of one length."""

    parameters: Array
    tokens: Array
    losses: Array

    @classmethod
    def of(cls, rows: ArrayLike) -> Self:
        """From rows of parameters, tokens and loss."""
        return cls(*np.asarray(rows, dtype=np.float64).reshape(-1, 3).T)

    def __len__(self) -> int:
        return len(self.losses)

    def where(self, mask: NDArray[np.bool_]) -> "Runs":
        return Runs(self.parameters[mask], self.tokens[mask], self.losses[mask])

    @property
    def compute(self) -> Array:
        return 6 * self.parameters * self.tokens


@dataclass(frozen=True)
class Law:
    E: float
    A: float
    B: float
    alpha: float
    beta: float

    def loss(self, parameters: ArrayLike, tokens: ArrayLike) -> Array:
        n, d = np.asarray(parameters, dtype=np.float64), np.asarray(tokens, dtype=np.float64)
        return np.asarray(self.E + self.A / n**self.alpha + self.B / d**self.beta)

    def __str__(self) -> str:
        return (
            f"L = {self.E:.4g} + {self.A:.4g} / N^{self.alpha:.3f} + "
            f"{self.B:.4g} / D^{self.beta:.3f}"
        )


def fit_law(runs: Runs) -> Law:
    """The law with the least Huber loss on the logarithms, from a grid of starts."""
    problem = _Problem(runs)
    points, costs = problem.descend(problem.starts(), np.ones(len(runs)), _FIRST_STEPS)
    finalists = points[np.argsort(costs)[:_FINALISTS]]
    points, costs = problem.descend(finalists, np.ones(len(runs)), _LAST_STEPS)
    return problem.law(points[costs.argmin()])


def bootstrap(runs: Runs, law: Law, count: int) -> list[Law]:
    """Fits with random weights on the runs. Unlike resampling, that never leaves too few runs."""
    problem = _Problem(runs)
    weights = np.random.default_rng(0).exponential(size=(count, len(runs)))
    points, _ = problem.descend(np.tile(problem.point(law), (count, 1)), weights, 2 * _FIRST_STEPS)
    return [problem.law(point) for point in points]


class _Problem:
    """Many fits at once. Sizes count from the runs' middle, which uncouples A from alpha."""

    def __init__(self, runs: Runs) -> None:
        sizes = np.log([runs.parameters, runs.tokens])
        self._middle = sizes.mean(axis=1)
        self._sizes = sizes - self._middle[:, None]
        self._losses = np.log(runs.losses)

    def starts(self) -> Array:
        least, usual = np.exp(self._losses.min()), np.exp(self._losses.mean())
        floors, shares, exponents = (0.1, 0.5, 0.9), (0.2, 0.8), (0.15, 0.4, 1.0)
        starts = []
        for floor, share, alpha, beta in itertools.product(floors, shares, exponents, exponents):
            rest = usual - floor * least
            starts.append([*np.log([floor * least, share * rest, (1 - share) * rest]), alpha, beta])
        return np.array(starts)

    def law(self, point: Array) -> Law:
        factors = np.exp(point[1:3] + point[3:] * self._middle)
        return Law(float(np.exp(point[0])), *factors.tolist(), *point[3:].tolist())

    def point(self, law: Law) -> Array:
        exponents = np.array([law.alpha, law.beta])
        terms = np.log([law.A, law.B]) - exponents * self._middle
        return np.concatenate([[np.log(law.E)], terms, exponents])

    def descend(self, points: Array, weights: Array, steps: int) -> tuple[Array, Array]:
        """Levenberg-Marquardt from each point, on reweighted squares. Returns points and costs."""
        damping = np.full(len(points), 1e-2)
        costs = self._costs(points, weights)
        for _ in range(steps):
            errors, shares = self._errors(points)
            slopes = np.concatenate([shares, -shares[:, 1:] * self._sizes], axis=1)
            pull = slopes * (weights / np.maximum(np.abs(errors), HUBER_DELTA))[:, None]
            curvature, gradient = pull @ slopes.transpose(0, 2, 1), pull @ errors[..., None]
            ridge = damping * np.trace(curvature, axis1=1, axis2=2)
            curvature += ridge[:, None, None] * np.eye(COEFFICIENTS)
            moved = points - np.linalg.solve(curvature, gradient)[..., 0]
            moved = moved.clip(_LOWEST, _HIGHEST)
            moved_costs = self._costs(moved, weights)
            is_better = moved_costs < costs
            points = np.where(is_better[:, None], moved, points)
            costs = np.where(is_better, moved_costs, costs)
            damping = (damping * np.where(is_better, 0.2, 5)).clip(1e-12, 1e3)
            if damping.min() == 1e3:
                break
        return points, costs

    def _errors(self, points: Array) -> tuple[Array, Array]:
        """The logarithms' errors, [points, runs], and each term's share, [points, 3, runs]."""
        terms = np.repeat(points[:, :3, None], len(self._losses), axis=2)
        terms[:, 1:] -= points[:, 3:, None] * self._sizes
        terms = np.exp(terms)
        total = terms.sum(axis=1)
        return np.log(total) - self._losses, terms / total[:, None]

    def _costs(self, points: Array, weights: Array) -> Array:
        size = np.abs(self._errors(points)[0])
        squared = np.minimum(size, HUBER_DELTA)
        return np.asarray((weights * squared * (size - squared / 2)).sum(axis=1))
