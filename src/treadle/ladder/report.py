"""A ladder's page: loss against compute with the fit, the self-test, and the best rates."""

from pathlib import Path

import numpy as np

from treadle.console import short_count
from treadle.ladder.design import Rung
from treadle.ladder.forecast import COVERAGE
from treadle.ladder.outcome import RUN_COLUMNS, Outcome
from treadle.reports import page
from treadle.reports.page import Html
from treadle.reports.plots import Series, line_plot

_CURVE_POINTS = 24


def write_ladder_report(outcome: Outcome, path: Path) -> None:
    forecast, test = outcome.forecast, outcome.forecaster.self_test
    verdict = "not possible" if test is None else "passed" if test.passed else "FAILED"
    headline = {
        "Forecast val_loss": f"{forecast.loss:.4f}",
        f"{COVERAGE:.0%} interval": f"{forecast.low:.3f} to {forecast.high:.3f}",
        "Parameters": short_count(forecast.parameters),
        "Tokens": short_count(forecast.tokens),
        "Self-test": verdict,
        "The ladder's cost, of the target's": f"{outcome.design.flops / outcome.target.flops:.1%}",
    }
    page.write_page(
        path,
        "Scaling ladder",
        page.facts(headline),
        *(page.paragraph(page.tag("strong", caution)) for caution in outcome.cautions()),
        *map(page.paragraph, outcome.sentences()),
        page.section("The fit", page.grid(_against_compute(outcome), _errors(outcome))),
        page.section("The self-test", _self_test(outcome)),
        page.section("Learning rates", _rates(outcome)),
        page.section(
            "Best settings by size and length", page.table(RUN_COLUMNS, outcome.shown_rows())
        ),
        page.folded("The target's recipe", page.preformatted(outcome.target_yaml())),
    )


def _against_compute(outcome: Outcome) -> Html:
    series = [
        one
        for color, rung in enumerate(outcome.design.rungs)
        for one in _rung_series(outcome, rung, color)
    ]
    series += _target_series(outcome, len(outcome.design.rungs))
    title = "Loss against compute, by parameters"
    return line_plot(title, series, x_label="FLOPs", y_label="val_loss", log_x=True)


def _rung_series(outcome: Outcome, rung: Rung, color: int) -> list[Series]:
    """Its runs, and the law between them."""
    runs, parameters = outcome.forecaster.runs, rung.shape.parameters
    if not (own := runs.where(runs.parameters == parameters)):
        return []
    flops = (own.tokens * rung.flops_per_token).tolist()
    tokens = np.geomspace(own.tokens.min(), own.tokens.max(), _CURVE_POINTS)
    law = outcome.forecaster.law.loss(parameters, tokens).tolist()
    return [
        Series(short_count(parameters), flops, own.losses.tolist(), "points", color=color),
        Series("", (tokens * rung.flops_per_token).tolist(), law, color=color),
    ]


def _target_series(outcome: Outcome, color: int) -> list[Series]:
    """The forecast, and the way there at the target's tokens per parameter."""
    target, forecast, family = outcome.target, outcome.forecast, outcome.design.family
    smallest, ratio = outcome.design.rungs[0].shape.width, target.tokens / target.parameters
    widths = [width for width in family.widths if smallest <= width < target.width]
    widths = [*widths[:: 1 + len(widths) // _CURVE_POINTS], target.width]
    sizes = np.array([family.parameters(width) for width in widths], dtype=float)
    flops = (ratio * sizes * [float(family.flops_per_token(width)) for width in widths]).tolist()
    law = outcome.forecaster.law.loss(sizes, ratio * sizes).tolist()
    ends = ([forecast.low], [forecast.high])
    return [
        Series(f"the law at {ratio:.3g} tokens per parameter", flops, law, "dashed", color=color),
        Series("forecast", [target.flops], [forecast.loss], "hollow", color=color, interval=ends),
    ]


def _errors(outcome: Outcome) -> Html:
    runs, series = outcome.forecaster.runs, []
    for color, rung in enumerate(outcome.design.rungs):
        own = runs.where(runs.parameters == rung.shape.parameters)
        errors = 100 * (outcome.forecaster.law.loss(own.parameters, own.tokens) / own.losses - 1)
        label = short_count(rung.shape.parameters)
        series.append(Series(label, own.tokens.tolist(), errors.tolist(), "joined", color=color))
    return line_plot("The law, less each run", series, x_label="tokens", y_label="%", log_x=True)


def _self_test(outcome: Outcome) -> Html:
    if (test := outcome.forecaster.self_test) is None:
        return Html()
    rows = ([*row, f"{error:+.2%}"] for row, error in zip(test.rows(), test.errors, strict=True))
    return page.table(["parameters", "tokens", "loss", "forecast without it", "error"], rows)


def _rates(outcome: Outcome) -> Html:
    design = outcome.design
    factors = design.ladder.lr_factors
    if len(factors) == 1:
        return Html()
    curves = []
    for result in outcome.results:
        if result.horizon == len(design.horizons) - 1:
            means = {standing.setting: standing.mean for standing in result.ranking}
            rates = [recipe.optimizer.lr for recipe in result.rung.plan.recipes]
            losses = [means[setting] for setting in range(len(factors))]
            curves.append(
                Series(short_count(result.rung.shape.parameters), rates, losses, "joined")
            )
    sizes = [rate.parameters for rate in outcome.rates]
    best = [
        Series("rungs", sizes, [rate.between for rate in outcome.rates], "joined"),
        Series("target", [outcome.target.parameters], [outcome.lr_factor], "points"),
    ]
    title = f"Loss at {design.horizons[-1]:g} tokens per parameter"
    return page.grid(
        line_plot(title, curves, x_label="learning rate", y_label="val_loss", log_x=True),
        line_plot(
            "The best rate by size",
            best,
            x_label="parameters",
            y_label="factor",
            log_x=True,
            log_y=True,
            y_limits=(factors[0] / 1.2, factors[-1] * 1.2),
        ),
    )
