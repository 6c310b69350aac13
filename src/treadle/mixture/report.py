"""A search on one HTML page."""

from pathlib import Path

import numpy as np

from treadle.console import short_count
from treadle.mixture.outcome import Outcome
from treadle.mixture.proposals import effect_curves
from treadle.reports.page import (
    Html,
    facts,
    folded,
    grid,
    paragraph,
    preformatted,
    section,
    table,
    tag,
    write_page,
)
from treadle.reports.plots import COLORS, Series, bar_plot, line_plot

_CURVE_POINTS = 40


def write_search_report(outcome: Outcome, path: Path) -> None:
    analysis, search = outcome.analysis, outcome.setup.search
    headline = {
        "Proxies": len(analysis.measured.runs),
        "Tokens per proxy": short_count(outcome.setup.proxy_tokens),
        "Cross-validated Spearman": _rounded(analysis.spearman),
        "Final budget": short_count(search.budget),
        "Most epochs allowed": search.max_epochs,
    }
    parts = (_verdict, _mixture, _predictor, _effects, _rounds, _overlap)
    write_page(path, "Mixture search", facts(headline), *(part(outcome) for part in parts))


def _verdict(outcome: Outcome) -> Html:
    verdict, targets = outcome.verdict, outcome.analysis.measured.targets
    rows = [
        [name, len(verdict.scores[name]), verdict.mean(name), verdict.spread(name), *by_target]
        for name, by_target in outcome.verdict_by_target.items()
    ]
    return section(
        "Verdict",
        *(paragraph(tag("strong", sentence)) for sentence in verdict.sentences()),
        table(["Mixture", "Seeds", "Objective", "Best to worst seed", *targets], rows),
        paragraph(
            f"Each run trained on {short_count(outcome.setup.judge_tokens)} tokens, and was scored "
            "on text that took no part in the search. The objective is the weighted mean of the "
            "targets' losses and error rates, so less is better."
        ),
        *map(paragraph, outcome.cautions()),
    )


def _mixture(outcome: Outcome) -> Html:
    analysis, data_path = outcome.analysis, outcome.megatron_data_path()
    shares = {"chosen": analysis.best.tolist(), "natural": outcome.setup.natural.tolist()}
    header = ["Source", "Pool tokens", "Natural", "Weight", "Delivered", "Final tokens", "Epochs"]
    return section(
        "The mixture",
        table(header, ([_rounded(cell, 4) for cell in row] for row in outcome.source_rows())),
        paragraph("Shares count tokens. The delivered ones are those that a confirming run read."),
        grid(bar_plot("Share of the tokens", analysis.measured.sources, shares)),
        folded("For a recipe", preformatted(outcome.sources_yaml())),
        folded("For Megatron", preformatted(f"--data-path {data_path}")) if data_path else "",
    )


def _predictor(outcome: Outcome) -> Html:
    analysis, measured = outcome.analysis, outcome.analysis.measured
    panels = [
        (
            "Objective",
            analysis.spearman,
            measured.objective,
            analysis.held_out @ measured.importance,
        )
    ]
    if len(measured.targets) > 1:
        correlations = analysis.spearman_by_target
        panels += zip(
            correlations, correlations.values(), measured.scores.T, analysis.held_out.T, strict=True
        )
    plots = []
    for name, correlation, true, predicted in panels:
        series = []
        for number, one in enumerate(outcome.rounds, 1):
            own = np.isin(measured.runs, list(one.objective))
            series.append(
                Series(f"round {number}", true[own].tolist(), predicted[own].tolist(), "points")
            )
        ends = [float(true.min()), float(true.max())]
        series.append(Series("exact", ends, ends, "dashed", color=8))
        title = name if correlation is None else f"{name}: Spearman {correlation:.3f}"
        plots.append(line_plot(title, series, x_label="measured", y_label="predicted"))
    return section(
        "Predicted against measured",
        paragraph(
            f"Each proxy as predicted by a fit ({analysis.predictor_name}) that left it out."
        ),
        grid(*plots),
    )


def _effects(outcome: Outcome) -> Html:
    analysis, sources = outcome.analysis, outcome.analysis.measured.sources
    tried = np.maximum(analysis.measured.mixtures.max(axis=0), analysis.best)
    shares = np.outer(tried, np.linspace(0, 1, _CURVE_POINTS) ** 2)
    at_best = analysis.predictor(analysis.best[None])[0]
    curves = effect_curves(analysis.predictor, analysis.best, shares) - at_best
    plots = []
    for start in range(0, len(sources), len(COLORS)):  # As many curves as there are colours.
        series = []
        for color, at in enumerate(range(len(sources))[start : start + len(COLORS)]):
            series += [
                Series(sources[at], shares[at].tolist(), curves[at].tolist(), color=color),
                Series("", [float(analysis.best[at])], [0.0], "points", color=color),
            ]
        plots.append(line_plot("Change in the objective", series, x_label="the source's share"))
    without = bar_plot("Change without the source", sources, {"": curves[:, 0].tolist()})
    return section(
        "Each source's effect",
        paragraph(
            "What the predictor expects when one source's share moves away from the chosen mixture "
            "(the dots), up to the most that a proxy had. The others keep their proportions."
        ),
        grid(*plots, without),
    )


def _rounds(outcome: Outcome) -> Html:
    sources = outcome.analysis.measured.sources
    rows, series = [], []
    proxies: list[list[object]] = []
    for number, one in enumerate(outcome.rounds, 1):
        summary = one.summary()
        counts = [number, summary["proxies"], len(one.left_out)]
        rows.append([*counts, summary["best"], summary["mean"], _rounded(one.spearman)])
        places = [len(proxies) + place for place in range(1, len(one.weights) + 1)]
        values = [one.objective.get(name) for name in one.weights]
        series.append(Series(f"round {number}", places, values, "points"))
        proxies += [
            [name, one.objective.get(name), *(round(weights[source], 4) for source in sources)]
            for name, weights in one.weights.items()
        ]
    left_out = [item for one in outcome.rounds for item in one.left_out.items()]
    return section(
        "Rounds",
        table(["Round", "Proxies", "Left out", "Best", "Mean", "Spearman, as foreseen"], rows),
        grid(line_plot("Objective of each proxy", series, x_label="proxy")),
        table(["Left out", "Why"], left_out),
        folded("Every proxy", table(["Proxy", "Objective", *sources], proxies)),
    )


def _overlap(outcome: Outcome) -> Html:
    overlap = outcome.overlap
    rows: list[list[object]] = [
        [
            source,
            round(100 * scanned, 1),
            *(round(100 * of[source], 2) for of in overlap.found.values()),
        ]
        for source, scanned in overlap.scanned.items()
    ]
    rows.append(["Any source", None, *(round(100 * s, 2) for s in overlap.found_anywhere.values())])
    return section(
        "Overlap with the targets",
        paragraph(
            f"The percentage of each target's runs of {overlap.passage_tokens} tokens that also "
            "stand in a source. Boilerplate accounts for a little; a leak for much."
        ),
        table(["Source", "% searched", *overlap.found], rows),
    )


def _rounded(value: object, digits: int = 3) -> object:
    return round(value, digits) if isinstance(value, float) else value
