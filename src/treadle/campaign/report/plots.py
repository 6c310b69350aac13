"""The figures of a campaign's report."""

import math
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from treadle.campaign.grid.definition import RATE_KEY
from treadle.campaign.grid.ranking import Rankings, Standing, leader
from treadle.campaign.grid.space import Space, is_number, short_key, value_label
from treadle.reports.page import Html
from treadle.reports.plots import COLORS, Limits, Series, line_plot, plot, token_plots
from treadle.run_folder import RunFolder

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_HEAT_ROWS = 24
_MOST_HEAT_COLUMNS = 12


def main_key(space: Space) -> str | None:
    """The key along which losses are drawn: the learning rate, else the one with most values."""
    longest = max(space.tuned_keys, key=lambda key: len(space.grid[key]), default=None)
    return RATE_KEY if RATE_KEY in space.tuned_keys else longest


def ranking_title(size: str | None, horizon: float) -> str:
    return f"Horizon {horizon:,}" + (f", {size}" if size else "")


def spans_ratios(values: Sequence[float]) -> bool:
    """Whether a logarithmic axis suits these values."""
    return min(values) > 0 and max(values) >= 2 * min(values)


def response_plot(space: Space, rankings: Rankings, horizon: int, key: str) -> Html:
    """The metric against one key: a curve for each size, or for the other keys' best values."""
    if not all(map(is_number, space.grid[key])):
        return Html()
    if space.has_sizes:
        curves = {size: _best_by(space, rankings[size, horizon], key) for size in space.sizes}
        colors = list(space.sizes)
    else:
        labels = _other_keys(space, None, key)
        curves = dict(list(_grouped(rankings[None, horizon], labels).items())[: len(COLORS)])
        colors = list(dict.fromkeys(labels.values()))
    series, value = [], space.metric.value
    for label, standings in curves.items():
        points = sorted(
            (space.settings[s.setting][key], value(s.mean), s.spread or 0) for s in standings
        )
        x, y, error = zip(*points, strict=True) if points else ((), (), ())
        color = colors.index(label) if len(colors) <= len(COLORS) else None
        series.append(Series(label, x, y, "joined", error, color))
    ranked = curves.values() if space.has_sizes else [rankings[None, horizon]]
    means = [[standing.mean for standing in standings] for standings in ranked]
    low, high = (limit and value(limit) for limit in _without_outliers(means))
    return line_plot(
        ranking_title(None, space.horizons[horizon]),
        series,
        x_label=key,
        y_label=space.metric.name,
        log_x=spans_ratios(space.grid[key]),
        y_limits=(high, low) if space.metric.maximize else (low, high),
    )


def _best_by(space: Space, ranking: Sequence[Standing], key: str) -> list[Standing]:
    """For each value of a key, the best standing that has it."""
    best: dict[float, Standing] = {}
    for standing in ranking:
        best.setdefault(space.settings[standing.setting][key], standing)
    return list(best.values())


def _without_outliers(arms: Sequence[Sequence[float]]) -> Limits:
    """Limits that let a run which nearly diverged leave the plot, and no size's usual runs."""
    finite = [some for losses in arms if (some := list(filter(math.isfinite, losses)))] or [[0.0]]
    low, worst = min(map(min, finite)), max(map(max, finite))
    usual = max(float(np.quantile(losses, 0.8, method="higher")) for losses in finite) - low
    return (low - 0.3 * usual, low + 3 * usual) if 0 < 4 * usual < worst - low else (None, None)


def heat_map(
    space: Space, ranking: Sequence[Standing], size: str | None, horizon: int, key: str
) -> Html:
    """Each setting's mean score. An empty cell was not run."""
    finite = [standing.mean for standing in ranking if math.isfinite(standing.mean)]
    if not finite:
        return Html()
    labels = _other_keys(space, size, key)
    groups = dict(list(_grouped(ranking, labels).items())[:_MOST_HEAT_ROWS])
    rows = [label for label in dict.fromkeys(labels.values()) if label in groups]
    columns = space.values(key, size)
    columns = sorted(columns) if all(map(is_number, columns)) else columns
    cells = {
        (row, columns.index(space.settings[standing.setting][key])): standing
        for row, label in enumerate(rows)
        for standing in groups[label]
    }
    # A few bad runs must not flatten the colours of the good ones.
    low, high = min(finite), max(float(np.quantile(finite, 0.85)), min(finite) + 1e-9)

    def draw(axes: "Axes") -> None:
        means = np.full((len(rows), len(columns)), np.nan)
        for (row, column), standing in cells.items():
            means[row, column] = min(standing.mean, high)
            if len(columns) <= _MOST_HEAT_COLUMNS:
                score = space.metric.value(standing.mean)
                text = f"{score:.3f}" if math.isfinite(score) else "diverged"
                axes.text(
                    column + 0.5,
                    row + 0.5,
                    text if standing.complete else f"({text})",
                    color="white" if standing.mean < low + 0.4 * (high - low) else "black",
                    weight="bold" if standing is leader(ranking) else "normal",
                    ha="center",
                    va="center",
                )
        ceiling = high + 0.15 * (high - low)
        axes.pcolormesh(means, cmap="Blues_r", vmin=low, vmax=ceiling, edgecolors="white")
        named = range(0, len(columns), math.ceil(len(columns) / _MOST_HEAT_COLUMNS))
        names = [value_label(columns[i], columns) for i in named]
        axes.set_xticks([i + 0.5 for i in named], [_in_lines(name, 24) for name in names])
        axes.set_yticks(np.arange(len(rows)) + 0.5, [_in_lines(label, 40) for label in rows])
        axes.set(xlabel=key, ylim=(len(rows), 0))
        axes.grid(visible=False)

    title = ranking_title(size, space.horizons[horizon])
    return plot(title, draw, tall=max(0.5, 0.25 + len(rows) / 10))


def _in_lines(label: str, width: int) -> str:
    return textwrap.fill(label, width, max_lines=2, placeholder="…")


def loss_curves(title: str, runs: Sequence[tuple[str, int, RunFolder]]) -> list[Html]:
    """Of runs, each with its label and colour. A continued run's begins with its parent's."""
    series = []
    for label, color, run in runs:
        lines = [line for line in run.read_metrics() if line.get("loss") is not None]
        x, y = [line["tokens"] for line in lines], [line["loss"] for line in lines]
        series.append(Series(label, x, y, color=color))
    return token_plots(title, series, y_label="training loss")


def _other_keys(space: Space, size: str | None, key: str) -> dict[int, str]:
    """A label for each setting of an arm, from the keys that vary in it and are not drawn."""
    others = {other: space.values(other, size) for other in space.tuned_keys if other != key}

    def part(other: str, value: object) -> str:
        text = value_label(value, others[other])
        name = short_key(other, space.grid)
        return f"{name}({text})" if isinstance(value, dict) else f"{name}={text}"

    varied = [other for other, values in others.items() if len(values) > 1]
    return {
        setting: " ".join(part(other, space.settings[setting][other]) for other in varied)
        for setting in space.arms[size]
    }


def _grouped(ranking: Sequence[Standing], labels: dict[int, str]) -> dict[str, list[Standing]]:
    """The standings under their settings' labels, best group first."""
    groups: dict[str, list[Standing]] = {}
    for standing in ranking:
        groups.setdefault(labels[standing.setting], []).append(standing)
    return groups
