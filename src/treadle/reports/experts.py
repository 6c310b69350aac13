"""How evenly a run's tokens were spread over its experts."""

from typing import TYPE_CHECKING

from treadle.reports.page import Html
from treadle.reports.plots import plot
from treadle.reports.run_data import RunData

if TYPE_CHECKING:
    from matplotlib.axes import Axes

LOAD_PREFIX = "expert_load/"
"""In the metrics, it is followed by the layer and the expert."""


def load_map(run: RunData) -> Html:
    """Each expert's load, at the last step that logged them."""
    records = (r for r in reversed(run.records) if any(k.startswith(LOAD_PREFIX) for k in r))
    if (newest := next(records, None)) is None:
        return Html()
    layers: dict[str, list[float]] = {}
    for key, load in newest.items():
        if key.startswith(LOAD_PREFIX):
            layers.setdefault(key.split("/")[1], []).append(load)

    def draw(axes: "Axes") -> None:
        image = axes.imshow(list(layers.values()), "RdBu_r", aspect="auto", vmin=0, vmax=2)
        image.set_interpolation("none")
        axes.figure.colorbar(image, extend="max", label="1 is the even share")
        shown = range(0, len(layers), 1 + len(layers) // 12)
        axes.set_yticks(shown, [list(layers)[row] for row in shown])
        axes.locator_params("x", integer=True)
        axes.set(xlabel="expert", ylabel="block")
        axes.grid(visible=False)

    return plot(f"Each expert's load at step {newest['step']}", draw)
