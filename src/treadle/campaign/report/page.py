"""`campaign report`: one HTML page, and its tables as CSV files."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from treadle.campaign.grid.metric import BITS_PER_BYTE, Metric
from treadle.campaign.grid.policies import Policy
from treadle.campaign.grid.progress import Progress
from treadle.campaign.grid.ranking import Standing, leader
from treadle.campaign.grid.space import Point, describe_settings, setting_cells
from treadle.campaign.grid.stored_grid import StoredGrid
from treadle.campaign.report.comparison import Pair, pair_runs, verdicts
from treadle.campaign.report.plots import heat_map, loss_curves, main_key, response_plot
from treadle.campaign.report.summary import Summary, rankings, rough, summarise
from treadle.campaign.trials.folder import CampaignFolder, Receipt
from treadle.console import short_count
from treadle.errors import InputError
from treadle.ownership import require_replaceable
from treadle.reports import page
from treadle.reports.tables import write_csv

_MOST_RANKED_ROWS = 50  # On the page. The CSV file has them all.
_TOKENIZER = "tokenizer/tokenizer.json"

Table = tuple[list[str], list[list[Any]]]


@dataclass(frozen=True)
class _Results:
    folder: CampaignFolder
    grid: StoredGrid
    receipts: dict[str, Receipt]
    progress: Progress
    rankings: list[list[Standing]]
    summary: Summary

    @classmethod
    def load(cls, folder: CampaignFolder) -> Self:
        grid = StoredGrid.load(folder)
        if grid is None:
            raise InputError(
                f"{folder.path} has no grid. A search writes its own report.html as it ends."
            )
        receipts = folder.read_receipts()
        progress = grid.progress(folder, receipts)
        summary = summarise(progress, grid.policy)
        return cls(folder, grid, receipts, progress, rankings(progress), summary)

    @property
    def tokenizers(self) -> set[str]:
        files = (receipt.files for _, receipt in self.grid.ended(self.receipts))
        return {one[_TOKENIZER]["sha256"] for one in files if _TOKENIZER in one}

    def by(self, metric: Metric) -> tuple[Progress, Policy]:
        grid = replace(self.grid, space=replace(self.grid.space, metric=metric))
        return grid.progress(self.folder, self.receipts), grid.policy


def write_report(
    folder: CampaignFolder, other: CampaignFolder | None = None, out: Path | None = None
) -> list[Path]:
    """Write the page, and the tables beside it. `out` is the page, or a folder for it."""
    results, out = _Results.load(folder), out or folder.path
    out = out if out.suffix.lower() in page.SUFFIXES else out / "report.html"
    tables = {
        "winners": results.summary.winners_table(exact=True),
        "rankings": _rankings_table(results),
        "runs": _runs_table(results),
        "tokens": _tokens_table(results),
    }
    comparison = page.Html()
    if other is not None:
        theirs = _Results.load(other)
        metric = results.grid.space.metric
        if metric.is_per_token and results.tokenizers != theirs.tokenizers:
            metric = Metric(BITS_PER_BYTE)
        pairs = pair_runs(results.by(metric), theirs.by(metric))
        tables["comparison"] = _pairs_table(pairs, metric)
        comparison = _comparison(pairs, metric, folder, other)
    paths = [out, *(out.with_name(f"{name}.csv") for name in tables)]
    if out.parent.resolve() != folder.path.resolve() or out.name != "report.html":
        require_replaceable(*paths)
    page.write_page(
        paths[0],
        f"Campaign {folder.path.name}",
        _headline(results.summary),
        _winners(results.summary),
        comparison,
        *_figures(results),
        page.section("Tokens", page.table(*tables["tokens"])),
        _rankings(tables["rankings"]),
    )
    for path, table in zip(paths[1:], tables.values(), strict=True):
        write_csv(path, *table)
    return paths


def _score_cell(metric: Metric, cost: float) -> float | str:
    return metric.value(cost) if math.isfinite(cost) else "diverged"


def _rankings_table(results: _Results) -> Table:
    space = results.grid.space
    rows = [
        [
            *(space.horizons[horizon], place, *setting_cells(space.settings[standing.setting])),
            *(len(standing.losses), _score_cell(space.metric, standing.mean), standing.spread),
        ]
        for horizon, ranking in enumerate(results.rankings)
        for place, standing in enumerate(ranking, 1)
    ]
    return ["horizon", "rank", *space.grid, "seeds", space.metric.name, "spread"], rows


def _runs_table(results: _Results) -> Table:
    """The table of all runs, which `replay` reads as it is."""
    space = results.grid.space
    rows = []
    for point, receipt in results.grid.ended(results.receipts):
        parent = receipt.parent or {}
        score = _score_cell(space.metric, results.progress.losses[point])
        rows.append(
            [
                *(*setting_cells(space.settings[point.setting]), point.seed),
                *(space.horizons[point.horizon], score, receipt.steps),
                *(receipt.tokens_trained, receipt.train_seconds, receipt.name),
                *(parent.get("run"), parent.get("step")),
            ]
        )
    further = ["steps", "tokens_trained", "train_seconds", "run", "parent", "parent_step"]
    return [*space.grid, "seed", "horizon", space.metric.name, *further], rows


def _tokens_table(results: _Results) -> Table:
    space = results.grid.space
    full, unasked = [0] * len(space.horizons), [0] * len(space.horizons)
    for point in space.points():
        full[point.horizon] += space.tokens(point)
        unasked[point.horizon] += space.tokens(point) * (point not in results.progress.losses)
    taken_over = [0] * len(space.horizons)
    for point, receipt in results.grid.ended(results.receipts):
        taken_over[point.horizon] += receipt.tokens - receipt.tokens_trained
    rows = [
        [h["horizon"], h["steps"], h["runs"], h["tokens"], continued, left * h["decided"], whole]
        for h, continued, left, whole in zip(
            results.summary.horizons, taken_over, unasked, full, strict=True
        )
    ]
    saved = ["saved_by_continuing", "saved_by_policy", "full_grid_from_scratch"]
    return ["horizon", "steps", "runs", "tokens_trained", *saved], rows


def _pairs_table(pairs: list[Pair], metric: Metric) -> Table:
    rows = [
        [
            *(p.horizon, p.kind, p.seed, *map(describe_settings, p.settings)),
            *map(metric.value, (*p.losses, p.difference)),
        ]
        for p in pairs
    ]
    sides = ["settings", "other_settings", metric.name, f"other_{metric.name}"]
    return ["horizon", "pairing", "seed", *sides, "difference"], rows


def _headline(summary: Summary) -> page.Html:
    is_done = all(horizon["decided"] for horizon in summary.horizons)
    saved = summary.full_tokens - summary.tokens
    share = f"{short_count(saved)} ({saved / summary.full_tokens:.0%})"
    return page.facts(
        {
            "policy": summary.policy,
            "runs": summary.runs if is_done else f"{summary.runs:,} so far",
            "tokens trained": short_count(summary.tokens),
            "saved, against the full grid from scratch": share if is_done else None,
        }
    )


def _winners(summary: Summary) -> page.Html:
    explanation = (
        f"Horizons are in {summary.unit.replace('_', ' ')}. {summary.metric} is the mean over "
        "seeds, the spread their standard deviation, and the lead the distance to the runner-up."
    )
    if not summary.winners:
        explanation = "No horizon has a winner yet."
    return page.section(
        "Winners", page.table(*summary.winners_table()), page.paragraph(explanation)
    )


def _comparison(
    pairs: list[Pair], metric: Metric, folder: CampaignFolder, other: CampaignFolder
) -> page.Html:
    header = ["horizon", "pairing", "pairs", "won", "difference", "standard error", "within noise"]
    rows = [
        [
            v.horizon,
            v.kind,
            v.pairs,
            v.first_wins,
            rough(metric.value(v.difference)),
            rough(v.error),
            v.within_noise,
        ]
        for v in verdicts(pairs)
    ]
    return page.section(
        f"Against {other.path.name}",
        page.table(header, rows),
        page.paragraph(
            f"Runs are paired by horizon and seed. The difference is {folder.path.name}'s "
            f"{metric.name} less the other's, and a pair is won where that is the better."
        ),
    )


def _figures(results: _Results) -> list[page.Html]:
    space, key = results.grid.space, main_key(results.grid.space)
    by_horizon = list(enumerate(results.rankings)) if key else []
    responses = [response_plot(space, ranking, h, key or "") for h, ranking in by_horizon]
    maps = [heat_map(space, ranking, h, key or "") for h, ranking in by_horizon]
    legend = "Darker is better. Brackets mark a mean of fewer seeds, and a gap a setting not run."
    return [
        page.section(f"Response to {key}", page.grid(*responses)),
        page.section("Heat maps", page.grid(*maps), page.paragraph(legend) if any(maps) else ""),
        page.section("Loss curves", page.grid(*_curves(results))),
    ]


def _curves(results: _Results) -> list[page.Html]:
    space, seed = results.grid.space, results.grid.space.seeds[0]
    leaders = enumerate(map(leader, results.rankings))
    best = [Point(standing.setting, seed, horizon) for horizon, standing in leaders if standing]
    line = [Point(last.setting, seed, h) for last in best[-1:] for h in range(last.horizon + 1)]
    line = [point for point in line if point in results.progress.losses]
    plots = {f"The best setting of each horizon, seed {seed}": best}
    if line != best:
        plots[f"The last winner at every horizon, seed {seed}"] = line
    return [
        loss_curves(title, space, points, lambda p: results.folder.run(results.grid.name(p)))
        for title, points in plots.items()
    ]


def _rankings(table: Table) -> page.Html:
    header, rows = table
    by_horizon: dict[float, list[list[Any]]] = {}
    for horizon, *cells in rows:
        by_horizon.setdefault(horizon, []).append(cells)
    parts = (
        page.folded(
            f"Horizon {horizon:,}: {min(len(cells), _MOST_RANKED_ROWS)} of {len(cells)} settings",
            page.table(header[1:], cells[:_MOST_RANKED_ROWS]),
        )
        for horizon, cells in by_horizon.items()
    )
    return page.section("Rankings", *parts)
