"""Forecasts with an interval, from a law that is first tested on the largest of its own runs."""

import math
from dataclasses import asdict, dataclass
from functools import cached_property
from statistics import NormalDist
from typing import Any

import numpy as np

from treadle.console import short_count
from treadle.errors import InputError
from treadle.ladder.law import COEFFICIENTS, Law, Runs, bootstrap, fit_law

COVERAGE = 0.9
FEWEST_RUNS = COEFFICIENTS + 1
_REFITS = 200
_ALIKE = 0.1
"""Sizes, or lengths, whose logarithms are this close count as one."""
_LEAST_FLOOR = 0.01
_LEAST_REACH = 2.0
"""The self-test leaves out the runs within this factor of the greatest compute."""


@dataclass(frozen=True)
class Forecast:
    parameters: int
    tokens: int
    loss: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.loss:.4f} ({COVERAGE:.0%} interval: {self.low:.4f} to {self.high:.4f})"


@dataclass(frozen=True)
class SelfTest:
    """The largest runs, forecast by a law that was fitted without them."""

    runs: Runs
    law: Law
    reach: float
    """The greatest compute among them, over that among the others."""
    distance: float
    """Their mean `_distance` from the others."""
    tolerance: float

    @property
    def errors(self) -> list[float]:
        """Each forecast's, as a part of the measured loss."""
        return [forecast / measured - 1 for _, _, measured, forecast in self.rows()]

    @property
    def error(self) -> float:
        return float(np.mean(np.abs(self.errors)))

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    def rows(self) -> list[tuple[int, int, float, float]]:
        """Parameters, tokens, the measured loss and its forecast."""
        runs = self.runs
        forecasts = self.law.loss(runs.parameters, runs.tokens)
        columns = zip(runs.parameters, runs.tokens, runs.losses, forecasts, strict=True)
        return [(int(n), int(d), float(loss), float(guess)) for n, d, loss, guess in columns]

    def to_dict(self) -> dict[str, Any]:
        keys = ("parameters", "tokens", "loss", "forecast")
        runs = [dict(zip(keys, row, strict=True)) for row in self.rows()]
        return {key: getattr(self, key) for key in ("passed", "error", "tolerance", "reach")} | {
            "runs": runs
        }

    def __str__(self) -> str:
        largest = f"{len(self.runs)} largest runs" if len(self.runs) > 1 else "largest run"
        return (
            f"Self-test {'passed' if self.passed else 'FAILED'}: fitted without the {largest}, "
            f"at up to {self.reach:.2g} times the others' compute, the law misses by "
            f"{self.error:.2%} on average ({100 * self.tolerance:g}% is allowed)."
        )


class Forecaster:
    """Runs of equal size and length count as seeds: their mean is fitted."""

    def __init__(self, runs: Runs, tolerance: float) -> None:
        self.runs, self._seed_variance = _merged(runs)
        if len(self.runs) < FEWEST_RUNS:
            raise InputError(
                f"The law has {COEFFICIENTS} coefficients, so it needs at least {FEWEST_RUNS} "
                f"finished runs that differ in size or length. There are {len(self.runs)}."
            )
        self.law = fit_law(self.runs)
        self.self_test = _self_test(self.runs, tolerance)

    @cached_property
    def _refits(self) -> list[Law]:
        return bootstrap(self.runs, self.law, _REFITS)

    @cached_property
    def scatter(self) -> float:
        """The deviation of the runs from the law, as a part of the loss."""
        runs = self.runs
        errors = np.log(self.law.loss(runs.parameters, runs.tokens) / runs.losses)
        return math.sqrt(np.square(errors).sum() / (len(runs) - COEFFICIENTS))

    def forecast(self, parameters: float, tokens: float) -> Forecast:
        """The loss of one further run."""
        if reason := _why_unknown(self.runs, parameters, tokens):
            raise InputError(
                f"{reason}, so they cannot forecast {short_count(parameters)} parameters at "
                f"{short_count(tokens)} tokens. Add runs that differ in that."
            )
        loss = float(self.law.loss(parameters, tokens))
        variance = np.var([np.log(law.loss(parameters, tokens)) for law in self._refits])
        variance += self.scatter**2 + self._seed_variance
        if test := self.self_test:  # Refits cannot see that the law has the wrong form.
            further = _distance(self.runs, parameters, tokens) / test.distance
            variance += (np.log1p(test.errors).mean() * further) ** 2
        factor = math.exp(_student(len(self.runs) - COEFFICIENTS) * math.sqrt(variance))
        return Forecast(round(parameters), round(tokens), loss, loss / factor, loss * factor)

    def cautions(self) -> list[str]:
        found = []
        if self.self_test is None:
            found.append(
                "The law is untested: without the largest runs, too few are left to forecast them. "
                "Intervals may be too narrow."
            )
        elif not self.self_test.passed:
            found.append(
                "The law failed its self-test, so do not rely on its forecasts. Larger or longer "
                "runs, more seeds or tuned learning rates may mend that."
            )
        runs = self.runs
        if reason := _why_unknown(runs, 100 * runs.parameters.max(), runs.tokens.min() / 10):
            found.append(f"{reason}, so they do not determine the coefficients one by one.")
        elif _LEAST_FLOOR * runs.losses.min() > self.law.E:
            found.append(
                "The runs show no floor to the loss (E is about 0), so forecasts far beyond them "
                "are likely to be too low."
            )
        return found

    def to_dict(self) -> dict[str, Any]:
        return {
            "law": asdict(self.law),
            "runs": len(self.runs),
            "scatter": self.scatter,
            "self_test": self.self_test and self.self_test.to_dict(),
        }

    def sentences(self) -> list[str]:
        fit = f"{self.law}, from {len(self.runs)} runs that scatter by {self.scatter:.2%}."
        return [fit, *([str(self.self_test)] if self.self_test else [])]


def _merged(runs: Runs) -> tuple[Runs, float]:
    """The means over seeds, and how much more one seed's log-loss varies than such a mean."""
    pairs = np.stack([runs.parameters, runs.tokens], axis=1)
    places, groups, counts = np.unique(pairs, axis=0, return_inverse=True, return_counts=True)
    groups = groups.reshape(-1)
    means = np.bincount(groups, runs.losses) / counts
    squares = np.square(np.log(runs.losses / means[groups])).sum()
    return Runs.of(np.column_stack([places, means])), float(squares / max(len(runs), 1))


def _self_test(runs: Runs, tolerance: float) -> SelfTest | None:
    """It leaves out the costliest run's size, larger ones, and runs that cost about as much."""
    compute = runs.compute
    is_large = runs.parameters >= runs.parameters[compute.argmax()]
    is_large |= compute > compute.max() / _LEAST_REACH
    large, rest = runs.where(is_large), runs.where(~is_large)
    places = list(zip(large.parameters, large.tokens, strict=True))
    if len(rest) < FEWEST_RUNS or any(_why_unknown(rest, *place) for place in places):
        return None
    distance = max(float(np.mean([_distance(rest, *place) for place in places])), _ALIKE)
    reach = compute.max() / rest.compute.max()
    return SelfTest(large, fit_law(rest), float(reach), distance, tolerance)


def _distance(runs: Runs, parameters: float, tokens: float) -> float:
    """The logarithm of the largest factor by which a run lies outside the others' range."""
    own = np.log([parameters, tokens, 6 * parameters * tokens])
    theirs = np.log([runs.parameters, runs.tokens, runs.compute])
    return float(np.max([own - theirs.max(axis=1), theirs.min(axis=1) - own], initial=0))


def _why_unknown(runs: Runs, parameters: float, tokens: float) -> str | None:
    """Why these runs say nothing of that one, however well the law fits them."""
    theirs, own = np.log([runs.parameters, runs.tokens]), np.log([parameters, tokens])
    for name, values, value in zip(("sizes", "lengths"), theirs, own, strict=True):
        has_third = ((values > values.min() + _ALIKE) & (values < values.max() - _ALIKE)).any()
        if not has_third and np.abs(values - value).min() > _ALIKE:
            return f"The runs have fewer than three {name}"
    middle = theirs.mean(axis=1)
    across = np.linalg.svd(theirs.T - middle, full_matrices=False).Vh[-1]
    is_line = np.ptp(across @ theirs) < _ALIKE
    if is_line and abs(across @ (own - middle)) > 2 * _ALIKE:
        return "The runs' lengths follow from their sizes"
    return None


def _student(freedom: int) -> float:
    """Student's t for the interval, by the Cornish-Fisher series where that is close."""
    if freedom == 1:
        return math.tan(math.pi * COVERAGE / 2)
    if freedom == 2:
        return COVERAGE * math.sqrt(2 / (1 - COVERAGE**2))
    z = NormalDist().inv_cdf((1 + COVERAGE) / 2)
    terms = (z, (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96)
    return sum(term / float(freedom) ** order for order, term in enumerate(terms))
