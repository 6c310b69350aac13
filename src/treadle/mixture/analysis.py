"""From measured runs to a chosen mixture, with the evidence for it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle.errors import InputError
from treadle.mixture.definition import FEWEST_RUNS, PredictorName
from treadle.mixture.predictors import Predictor, cross_validate, fit_predictor, spearman
from treadle.mixture.proposals import choose_mixture
from treadle.mixture.weights import Array


@dataclass(frozen=True)
class Measurements:
    """Runs, each with a mixture and a score on every target."""

    runs: list[str]
    sources: list[str]
    targets: list[str]
    mixtures: Array
    """[runs, sources]."""
    scores: Array
    """[runs, targets]."""
    importance: Array
    """The objective, of which less is better, is a run's scores times these."""

    @property
    def objective(self) -> Array:
        return self.scores @ self.importance

    def fit(self, name: PredictorName) -> Predictor:
        distinct = len(np.unique(self.mixtures, axis=0))
        if distinct < FEWEST_RUNS:
            raise InputError(
                f"A predictor needs scores for at least {FEWEST_RUNS} different mixtures, "
                f"and there are {distinct}."
            )
        return fit_predictor(name, self.mixtures, self.scores, self.importance)


@dataclass(frozen=True)
class Analysis:
    measured: Measurements
    predictor_name: PredictorName
    predictor: Predictor
    held_out: Array
    """[runs, targets]: each run's scores as predicted without that run."""
    best: Array

    @property
    def spearman(self) -> float | None:
        return spearman(self.held_out @ self.measured.importance, self.measured.objective)

    @property
    def spearman_by_target(self) -> dict[str, float | None]:
        columns = zip(self.measured.targets, self.held_out.T, self.measured.scores.T, strict=True)
        return {name: spearman(predicted, true) for name, predicted, true in columns}

    @property
    def weights(self) -> dict[str, float]:
        return dict(zip(self.measured.sources, self.best.tolist(), strict=True))

    def summary(self) -> dict[str, Any]:
        return {
            "runs": len(self.measured.runs),
            "predictor": self.predictor_name,
            "spearman": self.spearman,
            "spearman_by_target": self.spearman_by_target,
            "best": self.weights,
        }


def analyse(measured: Measurements, name: PredictorName, caps: Array, seed: int = 0) -> Analysis:
    predictor = measured.fit(name)
    held_out = cross_validate(name, measured.mixtures, measured.scores)
    best = choose_mixture(predictor, measured.mixtures, caps, np.random.default_rng(seed))
    return Analysis(measured, name, predictor, held_out, best)
