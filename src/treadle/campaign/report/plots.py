"""The figures of a campaign's report."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from treadle.campaign.grid.definition import RATE_KEY
from treadle.campaign.grid.ranking import Standing, leader
from treadle.campaign.grid.space import (
    Point,
    Space,
    describe_settings,
    is_number,
    short_key,
    value_text,
)
from treadle.reports.page import Html
from treadle.reports.plots import COLORS, Series, line_plot, plot
from treadle.run_folder import RunFolder

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_HEAT_ROWS = 24
_MOST_HEAT_COLUMNS = 12


def main_key(space: Space) -> str | None:
    """The key along which losses are drawn: the learning rate, else the one with most values."""
    varied = [key for key, values in space.grid.items() if len(values) > 1]
    longest = max(varied, key=lambda key: len(space.grid[key]), default=None)
    return RATE_KEY if RATE_KEY in varied else longest


def response_plot(space: Space, ranking: Sequence[Standing], horizon: int, key: str) -> Html:
    """The metric against one key, with a curve for each of the best combinations of the others."""
    if not all(map(is_number, space.grid[key])):
        return Html()
    curves = list(_by_other_keys(space, ranking, key).items())[: len(COLORS)]
    colors = list(dict.fromkeys(_other_keys(space, s, key) for s in range(len(space.settings))))
    series, value = [], space.metric.value
    for label, standings in curves:
        points = sorted(
            (space.settings[s.setting][key], value(s.mean), s.spread or 0) for s in standings
        )
        x, y, error = zip(*points, strict=True)
        color = colors.index(label) if len(colors) <= len(COLORS) else None
        series.append(Series(label, x, y, "joined", error, color))
    log_x = min(space.grid[key]) > 0 and max(space.grid[key]) >= 2 * min(space.grid[key])
    low, high = (limit and value(limit) for limit in _without_outliers([s.mean for s in ranking]))
    return line_plot(
        f"Horizon {space.horizons[horizon]:,}",
        series,
        x_label=key,
        y_label=space.metric.name,
        log_x=log_x,
        y_limits=(high, low) if space.metric.maximize else (low, high),
    )


def _without_outliers(losses: Sequence[float]) -> tuple[float | None, float | None]:
    """Limits that let a run which nearly diverged leave the plot."""
    finite = [loss for loss in losses if math.isfinite(loss)] or [0.0]
    low = min(finite)
    usual = float(np.quantile(finite, 0.8, method="higher")) - low
    return (
        (low - 0.3 * usual, low + 3 * usual) if 0 < 4 * usual < max(finite) - low else (None, None)
    )


def heat_map(space: Space, ranking: Sequence[Standing], horizon: int, key: str) -> Html:
    """Each setting's mean score. An empty cell was not run."""
    finite = [standing.mean for standing in ranking if math.isfinite(standing.mean)]
    if not finite:
        return Html()
    groups = dict(list(_by_other_keys(space, ranking, key).items())[:_MOST_HEAT_ROWS])
    every_row = dict.fromkeys(_other_keys(space, s, key) for s in range(len(space.settings)))
    rows = [label for label in every_row if label in groups]
    columns = space.grid[key]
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
        axes.set_xticks([i + 0.5 for i in named], [value_text(columns[i])[:24] for i in named])
        axes.set_yticks(np.arange(len(rows)) + 0.5, [label[:40] for label in rows])
        axes.set(xlabel=key, ylim=(len(rows), 0))
        axes.grid(visible=False)

    title = f"Horizon {space.horizons[horizon]:,}"
    return plot(title, draw, tall=max(0.5, 0.25 + len(rows) / 10))


def loss_curves(
    title: str, space: Space, points: Sequence[Point], run_of: Callable[[Point], RunFolder]
) -> Html:
    """A continued run's metrics begin with its parent's, so each curve starts at step 1."""
    series, late_losses = [], []
    for point in sorted(points, key=lambda point: -point.horizon):  # Short ones are drawn on top.
        lines = [line for line in run_of(point).read_metrics() if line.get("loss") is not None]
        x, y = [line["tokens"] for line in lines], [line["loss"] for line in lines]
        series.append(
            Series(f"horizon {space.horizons[point.horizon]:,}", x, y, color=point.horizon)
        )
        late_losses += y[len(y) // 4 :]
    # The first steps' fall would leave no room for the differences that matter.
    low, high = min(late_losses, default=0), max(late_losses, default=0)
    limits = (low - 0.05 * (high - low), high + 0.15 * (high - low)) if high > low else (None, None)
    return line_plot(title, series, x_label="tokens", y_label="training loss", y_limits=limits)


def _other_keys(space: Space, setting: int, key: str) -> str:
    varied = {k: v for k, v in space.settings[setting].items() if len(space.grid[k]) > 1}
    return describe_settings({short_key(k, space.grid): v for k, v in varied.items() if k != key})


def _by_other_keys(
    space: Space, ranking: Sequence[Standing], key: str
) -> dict[str, list[Standing]]:
    """The standings, grouped by the keys that are not drawn, best group first."""
    groups: dict[str, list[Standing]] = {}
    for standing in ranking:
        groups.setdefault(_other_keys(space, standing.setting, key), []).append(standing)
    return groups
