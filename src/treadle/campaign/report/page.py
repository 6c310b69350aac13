"""`campaign report`: one HTML page, and its tables as CSV files."""

from pathlib import Path
from typing import Any

from treadle.campaign.grid.metric import BITS_PER_BYTE, Metric
from treadle.campaign.grid.ranking import leader
from treadle.campaign.grid.space import Point
from treadle.campaign.report.by_size import best_setting_plots, compute_plot
from treadle.campaign.report.comparison import Pair, pair_runs, verdicts
from treadle.campaign.report.plots import (
    heat_map,
    loss_curves,
    main_key,
    ranking_title,
    response_plot,
)
from treadle.campaign.report.results import Results
from treadle.campaign.report.summary import Summary, rough
from treadle.campaign.report.tables import (
    pairs_table,
    rankings_table,
    runs_table,
    tokens_table,
    winners_with_sources,
    without_empty_size,
)
from treadle.campaign.trials.folder import CampaignFolder
from treadle.console import short_count
from treadle.ownership import require_replaceable
from treadle.reports import page
from treadle.reports.tables import write_csv

_MOST_RANKED_ROWS = 50  # On the page. The CSV file has them all.


def write_report(
    folder: CampaignFolder, other: CampaignFolder | None = None, out: Path | None = None
) -> list[Path]:
    """Write the page, and the tables beside it. `out` is the page, or a folder for it."""
    results, out = Results.load(folder), out or folder.path
    out = out if out.suffix.lower() in page.SUFFIXES else out / "report.html"
    tables = {
        "winners": winners_with_sources(results, exact=True),
        "rankings": rankings_table(results, exact=True),
        "runs": runs_table(results),
        "tokens": tokens_table(results),
    }
    comparison = page.Html()
    if other is not None:
        theirs = Results.load(other)
        metric = results.grid.space.metric
        if metric.is_per_token and results.tokenizers != theirs.tokenizers:
            metric = Metric(BITS_PER_BYTE)
        pairs = pair_runs(results.by(metric), theirs.by(metric))
        tables["comparison"] = pairs_table(pairs, metric)
        comparison = _comparison(pairs, metric, folder, other)
    paths = [out, *(out.with_name(f"{name}.csv") for name in tables)]
    if out.parent.resolve() != folder.path.resolve() or out.name != "report.html":
        require_replaceable(*paths)
    page.write_page(
        paths[0],
        f"Campaign {folder.path.name}",
        _headline(results.summary),
        _winners(results),
        comparison,
        *_figures(results),
        page.section("Tokens", page.table(*tables["tokens"])),
        _rankings(results),
    )
    for path, table in zip(paths[1:], tables.values(), strict=True):
        write_csv(path, *table)
    return paths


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


def _winners(results: Results) -> page.Html:
    summary = results.summary
    explanation = (
        f"Horizons are in {summary.unit.replace('_', ' ')}. {summary.metric} is the mean over "
        "seeds, the spread their standard deviation, and the lead the distance to the runner-up."
    )
    if not summary.winners:
        explanation = "No horizon has a winner yet."
    table = page.table(*winners_with_sources(results, exact=False))
    return page.section("Winners", table, page.paragraph(explanation))


def _comparison(
    pairs: list[Pair], metric: Metric, folder: CampaignFolder, other: CampaignFolder
) -> page.Html:
    header = ["horizon", "pairing", "pairs", "won", "difference", "standard error", "within noise"]
    rows = [
        [
            v.size,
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
        page.table(*without_empty_size((["size", *header], rows))),
        page.paragraph(
            f"Runs are paired by horizon and seed. The difference is {folder.path.name}'s "
            f"{metric.name} less the other's, and a pair is won where that is the better."
        ),
    )


def _figures(results: Results) -> list[page.Html]:
    space, key = results.grid.space, main_key(results.grid.space)
    responses, maps = [], []
    if key:
        horizons = range(len(space.horizons))
        responses = [response_plot(space, results.rankings, h, key) for h in horizons]
        # With sizes, a map of one row would only repeat a curve of the response.
        if not (space.has_sizes and len(space.tuned_keys) == 1 and any(responses)):
            maps = [heat_map(space, one, *place, key) for place, one in results.rankings.items()]
    legend = "Darker is better. Brackets mark a mean of fewer seeds, and a gap a setting not run."
    return [
        _sizes(results) if space.has_sizes else page.Html(),
        page.section(f"Response to {key}", page.grid(*responses)),
        page.section("Heat maps", page.grid(*maps), page.paragraph(legend) if any(maps) else ""),
        page.section("Loss curves", page.grid(*_curves(results))),
    ]


def _sizes(results: Results) -> page.Html:
    space, winners = results.grid.space, results.summary.winners
    settings = best_setting_plots(space, winners)
    legend = "Each point is a winner. A hollow one lies on the edge of the values tried."
    plots = page.grid(compute_plot(space, winners), *settings)
    return page.section("Sizes", plots, page.paragraph(legend) if any(settings) else "")


def _curves(results: Results) -> list[page.Html]:
    space, seed = results.grid.space, results.grid.space.seeds[0]
    best: dict[str | None, list[Point]] = {size: [] for size in space.arms}
    for (size, horizon), ranking in results.rankings.items():
        if standing := leader(ranking):
            best[size].append(Point(standing.setting, seed, horizon))

    def by_horizon(title: str, points: list[Point]) -> list[page.Html]:
        runs = [
            (f"horizon {space.horizons[point.horizon]:,}", point.horizon, results.run(point))
            for point in reversed(points)  # Short ones are drawn on top.
        ]
        return loss_curves(f"{title}, seed {seed}", runs)

    if space.has_sizes:
        longest = [
            (size, color, results.run(best[size][-1]))
            for color, size in enumerate(space.sizes)
            if best[size]
        ]
        plots = loss_curves(f"The last winner of each size, seed {seed}", longest)
        for size in space.sizes if len(space.horizons) > 1 else ():
            plots += by_horizon(f"The winners of {size}", best[size])
        return plots
    line = [
        Point(last.setting, seed, h) for last in best[None][-1:] for h in range(last.horizon + 1)
    ]
    line = [point for point in line if point in results.progress.losses]
    plots = by_horizon("The best setting of each horizon", best[None])
    if line != best[None]:
        plots += by_horizon("The last winner at every horizon", line)
    return plots


def _rankings(results: Results) -> page.Html:
    space = results.grid.space
    header, rows = rankings_table(results, exact=False)
    first = header.index("rank")
    groups: dict[str, list[list[Any]]] = {}
    for row in rows:
        title = ranking_title(row[0] if space.has_sizes else None, row[first - 1])
        groups.setdefault(title, []).append(row[first:])
    parts = (
        page.folded(
            f"{title}: {min(len(cells), _MOST_RANKED_ROWS)} of {len(cells)} settings",
            page.table(header[first:], cells[:_MOST_RANKED_ROWS]),
        )
        for title, cells in groups.items()
    )
    return page.section("Rankings", *parts)
