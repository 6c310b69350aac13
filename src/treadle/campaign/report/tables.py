"""The tables of a campaign's report. `exact` ones are for CSV files, the others for reading."""

import math
from collections.abc import Sequence
from typing import Any

from treadle.campaign.grid.metric import Metric
from treadle.campaign.grid.space import Point, describe_settings, setting_cells
from treadle.campaign.report.comparison import Pair
from treadle.campaign.report.results import Results
from treadle.campaign.report.summary import Table, cost_cells, setting_columns, winners_table


def winners_with_sources(results: Results, *, exact: bool) -> Table:
    space, winners = results.grid.space, results.summary.winners
    header, rows = winners_table(space, winners, exact=exact, with_cost=True)
    for row, winner in zip(rows, winners, strict=True):
        row[-1:-1] = results.source_losses(space.replicas(*winner.place_in(space)))
    return [*header[:-1], *results.source_columns, header[-1]], rows


def rankings_table(results: Results, *, exact: bool) -> Table:
    """Each row starts with its size, if there are several, and its horizon."""
    space = results.grid.space
    keys, cells_of = setting_columns(space, exact=exact)
    rows = []
    for (size, horizon), ranking in results.rankings.items():
        for place, standing in enumerate(ranking, 1):
            cell = space.cells[standing.setting][horizon]
            points = [Point(standing.setting, seed, horizon) for seed in standing.losses]
            rows.append(
                [
                    *([size] if size else []),
                    *(space.horizons[horizon], place, *cells_of(space.settings[standing.setting])),
                    *(len(points), _score_cell(space.metric, standing.mean), standing.spread),
                    *cost_cells(cell.parameters, cell.flops, exact=exact),
                    *results.source_losses(points),
                ]
            )
    scores = ["seeds", space.metric.name, "spread", "parameters", "flops", *results.source_columns]
    return [*(["size"] if space.has_sizes else []), "horizon", "rank", *keys, *scores], rows


def runs_table(results: Results) -> Table:
    """The table of all runs, which `replay` reads as it is."""
    space = results.grid.space
    rows = []
    for point, receipt in results.grid.ended(results.receipts):
        parent, cell = receipt.parent or {}, space.cell(point)
        score = _score_cell(space.metric, results.progress.losses[point])
        rows.append(
            [
                *(*setting_cells(space.settings[point.setting]), point.seed),
                *(space.horizons[point.horizon], score, receipt.steps),
                *(receipt.tokens_trained, receipt.train_seconds, receipt.name),
                *(parent.get("run"), parent.get("step"), cell.parameters, receipt.tokens),
                cell.flops if receipt.status == "finished" else None,
                *results.source_losses([point]),
            ]
        )
    further = ["steps", "tokens_trained", "train_seconds", "run", "parent", "parent_step"]
    further += ["parameters", "tokens", "flops", *results.source_columns]
    return [*space.grid, "seed", "horizon", space.metric.name, *further], rows


def tokens_table(results: Results) -> Table:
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


def pairs_table(pairs: Sequence[Pair], metric: Metric) -> Table:
    rows: list[list[Any]] = [
        [
            *(p.size, p.horizon, p.kind, p.seed, *map(describe_settings, p.settings)),
            *map(metric.value, (*p.losses, p.difference)),
        ]
        for p in pairs
    ]
    sides = ["settings", "other_settings", metric.name, f"other_{metric.name}"]
    return without_empty_size((["size", "horizon", "pairing", "seed", *sides, "difference"], rows))


def without_empty_size(table: Table) -> Table:
    """A table whose first column is the size, less that column where there is only one size."""
    header, rows = table
    return table if any(row[0] for row in rows) else (header[1:], [row[1:] for row in rows])


def _score_cell(metric: Metric, cost: float) -> float | str:
    return metric.value(cost) if math.isfinite(cost) else "diverged"
