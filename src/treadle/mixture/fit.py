"""`treadle mix fit`: choosing a mixture from results that were produced elsewhere."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from treadle.console import note, warn
from treadle.errors import InputError
from treadle.mixture.analysis import Measurements, analyse
from treadle.mixture.columns import runs_against
from treadle.mixture.definition import USUAL_MAX_EPOCHS, PredictorName
from treadle.mixture.predictors import require_predictor
from treadle.mixture.tables import read_mixtures, read_runs, read_sizes
from treadle.mixture.weights import apportion, limit_shares, token_limits


def fit_tables(
    mixtures: Path,
    scores: Path,
    *,
    sources: Sequence[str] = (),
    targets: Sequence[str] = (),
    predict: Path | None = None,
    predictor: PredictorName = "gp",
    maximize: bool = False,
    budget: int | None = None,
    sizes: Path | None = None,
    max_epochs: float | None = None,
) -> dict[str, Any]:
    """Fit to the mean of `targets`, or of all scores. Predictions are in the scores' own units."""
    require_predictor(predictor)
    if budget is not None and budget < 1:
        raise InputError("--budget must be at least 1.")
    if max_epochs is not None and not (sizes and 0 < max_epochs < math.inf):
        raise InputError("--max-epochs must be a positive number, and needs --sizes.")
    if sizes and not budget:
        raise InputError("--sizes caps the repeats within a budget, so it needs --budget.")
    measured = join_tables(mixtures, scores, targets, sources=sources, maximize=maximize)
    sources = measured.sources
    asked = read_mixtures(predict, sources) if predict else None
    limits, caps = None, np.ones(len(sources))
    if sizes and budget:
        limits = token_limits(read_sizes(sizes, sources), budget, max_epochs or USUAL_MAX_EPOCHS)
        caps = limit_shares(limits, budget)
    note(f"Fitting {', '.join(measured.targets)} to {len(measured.runs)} runs.")
    analysis = analyse(measured, predictor, caps)
    sign = -1 if maximize else 1
    result = analysis.summary()
    result["best_prediction"] = sign * float(analysis.predictor(analysis.best[None])[0])
    result["predictions"] = (sign * analysis.predictor(asked.values)).tolist() if asked else []
    result["predicted_rows"] = asked.names if asked else []
    if budget:
        result["tokens"] = apportion(analysis.weights, budget, limits)
    return result


def join_tables(
    mixtures: Path,
    scores: Path,
    targets: Sequence[str] = (),
    *,
    sources: Sequence[str] = (),
    maximize: bool = False,
) -> Measurements:
    """The runs that both files name, and that have every score."""
    weights, results = read_runs(mixtures, scores, sources, targets)
    against = [column for column in results.columns if runs_against(column, maximize=maximize)]
    if against and not targets:
        better, flag = ("less", "Drop") if maximize else ("more", "Add")
        raise InputError(
            f"{scores}: by its name, {better} of '{against[0]}' is better. {flag} --maximize, "
            "or name the scores with --target."
        )
    mixture_of = dict(zip(weights.names, weights.values, strict=True))
    scores_of = dict(zip(results.names, results.values, strict=True))
    runs = [name for name in mixture_of if name in scores_of and np.isfinite(scores_of[name]).all()]
    if left_out := sorted((mixture_of.keys() | scores_of.keys()) - set(runs)):
        warn(
            f"{len(left_out)} run(s) lack a mixture or a score, and are left out: "
            f"{', '.join(left_out[:10])}."
        )
    return Measurements(
        runs=runs,
        sources=weights.columns,
        targets=results.columns,
        mixtures=np.array([mixture_of[name] for name in runs]),
        scores=np.array([scores_of[name] for name in runs]),
        importance=np.full(len(results.columns), (-1 if maximize else 1) / len(results.columns)),
    )
