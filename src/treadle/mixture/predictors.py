"""Predicting a mixture's scores from the runs so far, with one model per target."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from treadle import extras
from treadle.mixture.definition import PredictorName
from treadle.mixture.weights import Array

FOLDS = 5
_Function = Callable[[Array], Array]


@dataclass(frozen=True)
class Predictor:
    """A fitted model from [mixtures, sources] to the objective, of which lower is better."""

    models: list[_Function]
    importance: Array
    """The objective is the targets' scores times these."""

    def __call__(self, mixtures: Array) -> Array:
        return self.scores(mixtures) @ self.importance

    def scores(self, mixtures: Array) -> Array:
        """The predicted scores, as [mixtures, targets]."""
        return np.column_stack([model(mixtures) for model in self.models])


def require_predictor(name: PredictorName) -> None:
    for module in {"gp": ["scipy"], "ridge": ["sklearn"], "lightgbm": ["scipy", "lightgbm"]}[name]:
        extras.require(module, extra="mix", purpose=f"The predictor '{name}'")


def fit_predictor(
    name: PredictorName, mixtures: Array, scores: Array, importance: Array
) -> Predictor:
    """Fit to `mixtures` [runs, sources] and `scores` [runs, targets]."""
    fit = {"gp": _fit_gaussian_process, "lightgbm": _fit_lightgbm, "ridge": _fit_ridge}[name]
    return Predictor([fit(mixtures, column) for column in scores.T], importance)


def cross_validate(name: PredictorName, mixtures: Array, scores: Array) -> Array:
    """Each run's scores as predicted by models that were fitted, from nothing, without it."""
    # Repeats of a mixture share a fold, or each would give the other away.
    distinct, group = np.unique(mixtures, axis=0, return_inverse=True)
    folds = np.random.default_rng(0).permutation(len(distinct))[group] % FOLDS
    predicted = np.empty_like(scores)
    for fold in np.unique(folds):
        held = folds == fold
        predictor = fit_predictor(name, mixtures[~held], scores[~held], np.ones(scores.shape[1]))
        predicted[held] = predictor.scores(mixtures[held])
    return predicted


def spearman(first: Array, second: Array) -> float | None:
    """The rank correlation; None if either side is constant."""
    from scipy.stats import spearmanr

    if len(first) < 2 or np.ptp(first) == 0 or np.ptp(second) == 0:
        return None
    return float(spearmanr(first, second).statistic)


def _log_shares(mixtures: Array) -> Array:
    """A source's first percent changes a loss far more than its fiftieth."""
    return np.log(mixtures + 1e-3)


def _fit_gaussian_process(mixtures: Array, values: Array) -> _Function:
    from treadle.mixture.gaussian_process import GaussianProcess

    model = GaussianProcess().fit(_log_shares(mixtures), values)
    return lambda new: model.predict(_log_shares(new))


def _fit_ridge(mixtures: Array, values: Array) -> _Function:
    from sklearn.linear_model import RidgeCV

    model = RidgeCV(alphas=np.logspace(-3, 3, 13)).fit(_log_shares(mixtures), values)
    return lambda new: np.asarray(model.predict(_log_shares(new)))


def _fit_lightgbm(mixtures: Array, values: Array) -> _Function:
    """RegMix's 1,000 rounds at a learning rate of 0.01, with CLIMB's small trees."""
    import lightgbm

    settings = {
        "objective": "regression",
        "learning_rate": 0.01,
        "max_depth": 4,
        "min_data_in_leaf": min(5, max(1, len(values) // 4)),
        "min_data_in_bin": 1,
        "deterministic": True,
        "num_threads": 1,
        "verbosity": -1,
    }
    model = lightgbm.train(settings, lightgbm.Dataset(mixtures, values), num_boost_round=1000)
    return lambda new: np.asarray(model.predict(new, num_threads=1))
