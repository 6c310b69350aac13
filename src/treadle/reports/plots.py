"""Plots as inline SVG, for `reports.page`."""

import io
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import NDArray

from treadle.console import short_count
from treadle.reports.page import Html, tag

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COLORS = (
    *("#0b6bcb", "#e8710a", "#1a936f", "#c2255c", "#7048e8"),
    *("#8d6e4a", "#15aabf", "#b59a00", "#5b6575", "#e57fb0"),
)
MAX_POINTS = 600
_SIZE_INCHES = (4.6, 2.9)
Numbers = Sequence[float | None]


@dataclass(frozen=True)
class Series:
    """Points with a name. Those that are None or not finite are left out."""

    label: str
    x: Numbers
    y: Numbers
    style: Literal["line", "dashed", "points", "joined"] = "line"
    """`joined` is points and a line. A long `line` shows the means of neighbouring points."""
    error: Numbers | None = None
    """Half the length of each error bar."""
    color: int | None = None
    """An index into COLORS. Default: the series' place in the plot."""


def swatch(color: int, *, dashed: bool = False) -> Html:
    """A short line in the colour that plots give to this index."""
    look = f"color:{COLORS[color % len(COLORS)]}" + (";border-top-style:dotted" if dashed else "")
    return Html(f'<span class="swatch" style="{look}"></span>')


def plot(
    title: str,
    draw: "Callable[[Axes], object]",
    *,
    legend: Sequence[Html] = (),
    tall: float = 1.0,
    fit_labels: bool = True,
) -> Html:
    """A figure in the page's style, whose content `draw` puts on the axes.

    Without `fit_labels` the margins are fixed: that suits numbers, and takes half the time.
    """
    import matplotlib as mpl
    from matplotlib.figure import Figure

    # Text stays text, which the browser draws in any script; a dollar sign is not mathematics.
    with mpl.rc_context({"svg.fonttype": "none", "text.parse_math": False, "font.size": 9}):
        mpl.rcParams["svg.hashsalt"] = "treadle"
        figure = Figure(figsize=(_SIZE_INCHES[0], _SIZE_INCHES[1] * tall))
        if fit_labels:
            figure.set_layout_engine("constrained")
        else:
            figure.subplots_adjust(left=0.165, right=0.97, bottom=0.16, top=0.97)
        axes = figure.add_subplot(axisbelow=True)
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[["left", "bottom"]].set_color("#aab2bd")
        axes.tick_params(which="both", color="#aab2bd", labelcolor="#5b6575")
        axes.grid(color="#e9ecf0")
        svg = io.StringIO()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from")
            draw(axes)
            metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
            figure.savefig(svg, format="svg", metadata=metadata)
    drawing = Html("<svg" + svg.getvalue().partition("<svg")[2])
    return tag("figure", tag("figcaption", title), drawing, tag("div", *legend, style="legend"))


def line_plot(
    title: str,
    series: Sequence[Series],
    *,
    x_label: str = "",
    y_label: str = "",
    log_x: bool = False,
    log_y: bool = False,
    y_limits: tuple[float | None, float | None] = (None, None),
    marks: Sequence[float] = (),
) -> Html:
    """Curves or scattered points, or nothing when no series has a point. `marks` are on x."""
    shown = [
        (one, index if one.color is None else one.color, points)
        for index, one in enumerate(series)
        if (points := _points(one, log_x, log_y)).size
    ]

    def draw(axes: "Axes") -> None:
        for one, color, (x, y, error) in shown:
            marked = one.style in ("points", "joined") or len(x) == 1
            axes.errorbar(
                x,
                y,
                yerr=None if one.error is None else error,
                color=COLORS[color % len(COLORS)],
                linestyle={"points": "none", "dashed": "--"}.get(one.style, "-"),
                marker="o" if marked else "",
                markersize=3.5,
                linewidth=1.3,
                elinewidth=0.8,
            )
        for mark in marks:
            axes.axvline(mark, color="#5b6575", linestyle=":", linewidth=1)
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.set(xscale="log" if log_x else "linear", yscale="log" if log_y else "linear")
        axes.set_ylim(*y_limits)
        _label_ticks(axes, whole_x=all((points[0] % 1 == 0).all() for _, _, points in shown))

    legend = {
        one.label: tag("span", swatch(color, dashed=one.style == "dashed"), one.label)
        for one, color, _ in shown
        if one.label
    }
    return plot(title, draw, legend=list(legend.values()), fit_labels=False) if shown else Html()


def bar_plot(
    title: str, labels: Sequence[str], groups: Mapping[str, Sequence[float]], *, x_label: str = ""
) -> Html:
    """Horizontal bars: for each label, one bar from each group."""

    def draw(axes: "Axes") -> None:
        height = 0.8 / len(groups)
        for index, values in enumerate(groups.values()):
            places = np.arange(len(labels)) - 0.4 + (index + 0.5) * height
            axes.barh(places, values, height, color=COLORS[index % len(COLORS)])
        axes.set_yticks(range(len(labels)), [s if len(s) <= 30 else s[:29] + "…" for s in labels])
        axes.set(xlabel=x_label, ylim=(len(labels) - 0.5, -0.5))
        axes.grid(axis="y", visible=False)

    legend = [tag("span", swatch(index), name) for index, name in enumerate(groups) if name]
    tall = max(1.0, len(labels) * (1 + len(groups)) / 32)
    return plot(title, draw, legend=legend, tall=tall) if labels and groups else Html()


def _points(series: Series, log_x: bool, log_y: bool) -> NDArray[np.float64]:
    """Rows of x, y and error."""
    errors = [0.0] * len(series.x) if series.error is None else series.error
    points: NDArray[np.float64] = np.array([series.x, series.y, errors], dtype=float)
    usable = np.isfinite(points[:2]).all(axis=0)
    usable &= (points[0] > 0 if log_x else True) & (points[1] > 0 if log_y else True)
    points = np.nan_to_num(points[:, usable])
    if series.style in ("line", "dashed") and points.shape[1] > MAX_POINTS:
        return np.stack([part.mean(axis=1) for part in np.array_split(points, MAX_POINTS, 1)], 1)
    return points


def _label_ticks(axes: "Axes", *, whole_x: bool) -> None:
    from matplotlib import ticker

    if whole_x and axes.get_xscale() == "linear":
        locator = ticker.MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)
        axes.xaxis.set_major_locator(locator)
    for axis in (axes.xaxis, axes.yaxis):
        low, high = axis.get_view_interval()
        if axis.get_scale() == "log":
            decades = math.log10(high / low)
            if decades < 1:
                axis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
            elif decades < 3:
                axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
            axis.set_minor_locator(ticker.NullLocator())
        # Three digits tell ticks apart only when the axis is not a narrow band far from zero.
        if high >= 1e4 and high - low > 0.1 * high:
            axis.set_major_formatter(lambda value, _: short_count(value))
        else:
            axis.set_major_formatter("{x:,.7g}")
