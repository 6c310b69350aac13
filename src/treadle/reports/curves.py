"""The plots of a run's report. Each is left out when no run has its metric."""

from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import Any, Literal

from treadle.files import read_manifest
from treadle.recipe.schema import Recipe
from treadle.reports.experts import load_map
from treadle.reports.page import Html, grid
from treadle.reports.plots import Series, line_plot, token_plots
from treadle.reports.run_data import RunData
from treadle.reports.scores import SCORE_PREFIX, is_score

PROBE_FORMAT = 1
PROBE_FOLDER = "probe"
Style = Literal["line", "joined"]


class Curves:
    """Plots of one run by step, or of several by tokens, which compares unequal batches fairly.

    Losses are always by tokens.
    """

    def __init__(self, runs: Sequence[RunData]) -> None:
        self._runs = runs
        by_tokens = len(runs) > 1 and all("tokens" in r for run in runs for r in run.records)
        self._x = "tokens" if by_tokens else "step"
        self.stage_starts = self._stage_starts(self._x)

    def training(self) -> Html:
        return grid(
            *self._losses(),
            self._by_source("Validation loss", "val_loss/", "joined"),
            self._metric("Validation bits per byte", "val_bits_per_byte", "joined"),
            self._metric("Learning rate", "lr", from_zero=True),
            self._metric("Gradient norm", "grad_norm", log=True),
            self._metric("Tokens per second", "tokens_per_second", from_zero=True),
            self._metric("Model FLOP utilisation", "mfu", from_zero=True),
            self._metric("Skipped steps", "skipped_steps", from_zero=True),
        )

    def benchmarks(self) -> Html:
        """The scores that were taken more than once."""
        return grid(
            *(
                self._metric(name.replace("/", ": "), SCORE_PREFIX + name, "joined")
                for name in score_names(self._runs)
                if any(len(run.having(SCORE_PREFIX + name)) > 1 for run in self._runs)
            )
        )

    def data(self) -> Html:
        return grid(
            self._by_source("Delivered share", "share/", "line"),
            self._by_source("Epochs", "epochs/", "line"),
        )

    def low_bit(self) -> Html:
        return grid(
            self._metric("Levels in use", "levels_used", from_zero=True),
            self._metric("Entropy of the levels", "level_entropy", from_zero=True),
            self._metric("Share of weights clipped", "clipped_share", from_zero=True),
        )

    def experts(self) -> Html:
        return grid(
            self._metric("Load of the busiest expert", "expert_load_max", from_zero=True),
            self._metric("Load of the least used expert", "expert_load_min", from_zero=True),
            load_map(self._runs[0]) if len(self._runs) == 1 else Html(),
        )

    def gossip(self) -> Html:
        return grid(
            self._metric("Distance between workers", "worker_distance", from_zero=True),
            self._metric("Bytes sent", "bytes_sent", from_zero=True),
        )

    def both_splits(self, title: str, key: str) -> list[Html]:
        """A metric of the steps' rows and of the held-out ones: for one run, in one plot."""
        if len(self._runs) > 1:
            held_out = self._metric(f"{title}, held out", f"val_{key}", "joined")
            return [self._metric(title, key), held_out]
        series = [
            *self._series(self._runs[0], key, "training", "line", 0),
            *self._series(self._runs[0], f"val_{key}", "validation", "joined", 1),
        ]
        return [self._plot(title, series)]

    def _stage_starts(self, x: str) -> list[float]:
        return sorted(
            {
                record[x]
                for run in self._runs
                for before, record in pairwise(run.having("lr"))
                if record.get("stage") != before.get("stage")
            }
        )

    def _losses(self) -> list[Html]:
        def of_each_run(key: str, style: Style) -> list[Series]:
            return [
                part
                for color, run in enumerate(self._runs)
                for part in self._series(run, key, run.name, style, color, "tokens")
            ]

        marks = self._stage_starts("tokens")
        if len(self._runs) > 1:
            return [
                *token_plots("Training loss", of_each_run("loss", "line"), marks=marks),
                *token_plots("Validation loss", of_each_run("val_loss", "joined"), marks=marks),
            ]
        [run] = self._runs
        series = [
            *self._series(run, "loss", "training", "line", 0, "tokens"),
            *self._series(run, "val_loss", "validation", "joined", 1, "tokens"),
            *self._series(run, "unaveraged_val_loss", "not averaged", "joined", 2, "tokens"),
        ]
        name = run.settings.get("objective.name")
        if name == "grpo":  # Its loss tells nothing of progress, and its rewards have a section.
            return []
        unit = "pair" if name == "dpo" else "token"
        return token_plots("Loss", series, y_label=f"nats per {unit}", marks=marks)

    def _metric(
        self,
        title: str,
        key: str,
        style: Style = "line",
        *,
        log: bool = False,
        from_zero: bool = False,
    ) -> Html:
        named = len(self._runs) > 1
        series = [
            part
            for color, run in enumerate(self._runs)
            for part in self._series(run, key, run.name if named else "", style, color)
        ]
        highest = max((y for one in series for y in one.y if y is not None), default=0)
        if from_zero and highest <= 0:
            return Html()
        limits = (0, 1.05 * highest) if from_zero else (None, None)
        return self._plot(title, series, log_y=log, y_limits=limits)

    def _by_source(self, title: str, prefix: str, style: Style) -> Html:
        names = sorted({name for run in self._runs for name in run.names_under(prefix)})
        if len(names) < 2:
            return Html()
        if len(self._runs) > 1:
            plots = (self._metric(f"{title}: {name}", prefix + name, style) for name in names)
            return Html("".join(plots))
        series = [
            part
            for color, name in enumerate(names)
            for part in self._series(self._runs[0], prefix + name, name, style, color)
        ]
        return self._plot(f"{title} by source", series)

    def _plot(self, title: str, series: Sequence[Series], **options: Any) -> Html:
        return line_plot(title, series, x_label=self._x, marks=self.stage_starts, **options)

    def _series(
        self, run: RunData, key: str, label: str, style: Style, color: int, by: str | None = None
    ) -> list[Series]:
        """One line, which breaks where the validation's rows changed."""
        lines = []
        for _, group in groupby(run.having(key), lambda r: "val_" in key and r.get("val_set")):
            records = list(group)
            errors = [record.get(f"{key}_stderr") for record in records]
            x, y = [r.get(by or self._x) for r in records], [r[key] for r in records]
            lines.append(Series(label, x, y, style, errors if any(errors) else None, color))
        return lines


def score_names(runs: Sequence[RunData]) -> list[str]:
    """The names of the benchmark scores, such as `hellaswag/acc`."""
    names = dict.fromkeys(name for run in runs for name in run.names_under(SCORE_PREFIX))
    return [name for name in names if is_score(name)]


def probe_plots(run: RunData) -> Html:
    """The newest probe: for each kind of module, its spread from the first block to the last."""
    files = (run.folder.path / PROBE_FOLDER).glob("step-*.json")
    newest = max(files, key=lambda path: (len(path.name), path.name), default=None)
    if newest is None or not run.folder.has_saved_recipe():
        return Html()
    probe = read_manifest(newest, PROBE_FORMAT)
    shape = Recipe.load(run.folder.recipe).model.shape()
    matrices, plots = shape.model_copy(update={"block": None}).matrices(), []  # Needs no plug-in.
    for tensor in ("weight", "gradient", "output", "output_gradient"):
        spreads: dict[str, dict[int, float]] = {}
        for spec in matrices:
            if found := probe["modules"].get(spec.path, {}).get(tensor):
                label = spec.module.rpartition(".")[2]
                spreads.setdefault(label, {})[spec.layer or 0] = found["std"]
        series = [Series(k, list(v), list(v.values()), "joined") for k, v in spreads.items()]
        title = f"Std of each {tensor.replace('_', ' ')} at step {probe['step']}"
        plots.append(line_plot(title, series, x_label="block", log_y=True))
    return grid(*plots)
