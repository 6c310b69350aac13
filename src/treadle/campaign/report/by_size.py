"""The figures that set a campaign's sizes side by side."""

from collections.abc import Sequence

from treadle.campaign.grid.ranking import Winner
from treadle.campaign.grid.space import Space, is_number
from treadle.campaign.report.plots import spans_ratios
from treadle.reports.page import Html
from treadle.reports.plots import Series, line_plot


def compute_plot(space: Space, winners: Sequence[Winner]) -> Html:
    """Each size's winners, from the shortest horizon to the longest."""
    series = []
    for size in space.sizes:
        own = [winner for winner in winners if winner.size == size]
        flops, scores = [one.flops for one in own], [one.score for one in own]
        series.append(Series(size, flops, scores, "joined", [one.spread for one in own]))
    name = space.metric.name
    return line_plot(f"{name} against compute", series, x_label="FLOPs", y_label=name, log_x=True)


def best_setting_plots(space: Space, winners: Sequence[Winner]) -> list[Html]:
    """For each key that is a number, its winning value against the size."""
    keys = [key for key in space.tuned_keys if all(map(is_number, space.grid[key]))]
    return [_best_values(space, winners, key) for key in keys]


def _best_values(space: Space, winners: Sequence[Winner], key: str) -> Html:
    series = []
    for color, horizon in enumerate(space.horizons):
        own = [winner for winner in winners if winner.horizon == horizon]
        x, y = [one.parameters for one in own], [one.settings[key] for one in own]
        on_edge = [value if key in one.on_edge else None for one, value in zip(own, y, strict=True)]
        series.append(Series(f"horizon {horizon:,}", x, y, "joined", color=color))
        series.append(Series("", x, on_edge, "hollow", color=color))
    # The axis covers all that was tried, so that a value which stays put looks it.
    low, high = min(space.grid[key]), max(space.grid[key])
    log_y, margin = spans_ratios(space.grid[key]), 0.08
    factor = (high / low) ** margin if log_y else 1
    shift = 0 if log_y else margin * (high - low)
    return line_plot(
        f"The best {key}",
        series,
        x_label="parameters",
        log_x=True,
        log_y=log_y,
        y_limits=(low / factor - shift, high * factor + shift),
    )
