"""Tells the seeds in a table of runs from the settings of a sweep, of which the best is fitted."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from treadle.console import note, warn
from treadle.errors import InputError
from treadle.tables.cells import column_key, find_column
from treadle.tables.numbers import number_text
from treadle.tables.records import Record
from treadle.tables.remarks import some_of

_SETTING = re.compile(
    r"(optimizer|schedule)\..+|(.+[._/])?(lr|learning_?rate|lr_factor|bs|batch(_?size)?|wd"
    r"|weight_?decay|beta_?\d|momentum|warmup(_steps)?|dropout|optimizer|schedule|setting)"
)
_SEED_SPREAD = 0.05
_ROUNDING = 0.02


@dataclass(frozen=True)
class Row:
    record: Record
    parameters: float
    tokens: float
    loss: float
    """Infinite if the run diverged."""


def best_settings(rows: Sequence[Row]) -> list[Row]:
    """For each size and length, the seeds of the setting with the least mean loss."""
    if not rows:
        return []
    columns = list(dict.fromkeys(column for row in rows for column in row.record.values))
    named = [column for column in columns if _SETTING.fullmatch(column_key(column))]
    seed = find_column(columns, "seed")
    places: dict[object, dict[object, list[Row]]] = defaultdict(lambda: defaultdict(list))
    seen: Counter[object] = Counter()
    alike = _alike_lengths(rows) if named else {}
    for row in rows:
        place, values = (row.parameters, row.tokens), row.record.values
        setting = tuple(_value(values.get(column)) for column in named)
        # A seed that comes again belongs to another setting, whichever column tells them apart.
        run = place, setting, _value(values.get(seed)) if seed else ""
        seen[run] += bool(run[-1])
        places[alike.get(place, place)][setting, seen[run]].append(row)
    origin = rows[0].record.origin
    if swept := sum(len(settings) > 1 for settings in places.values()):
        note(f"{origin}: {swept} sizes and lengths have several settings. The best is fitted.")
    best = [min(settings.values(), key=_mean_loss) for settings in places.values()]
    if not seed and (apart := next(filter(_are_apart, best), None)):
        raise InputError(
            f"{origin}: rows {some_of(row.record.number for row in apart)} have one size and "
            f"length, but their losses differ by over {_SEED_SPREAD:.0%}. Tell them apart in a "
            "column 'setting' or 'seed'. If one diverged, write 'diverged' as its loss."
        )
    for apart in filter(_are_apart, best):
        warn(
            f"{origin}: the seeds in rows {some_of(row.record.number for row in apart)} differ by "
            f"over {_SEED_SPREAD:.0%}. If one diverged, write 'diverged' as its loss."
        )
    return [row for seeds in best for row in seeds]


def _alike_lengths(rows: Sequence[Row]) -> dict[tuple[float, float], tuple[float, float]]:
    """Each batch size rounds a length to its own whole steps. This maps them to the shortest."""
    alike, first = {}, (0.0, 0.0)
    for place in sorted({(row.parameters, row.tokens) for row in rows}):
        if place[0] != first[0] or place[1] > (1 + _ROUNDING) * first[1]:
            first = place
        alike[place] = first
    return alike


def _value(cell: object) -> str:
    """0.001 and 1e-3 are one setting."""
    text = number_text(cell)
    try:
        return repr(float(text.replace(",", ".")))
    except ValueError:
        return text


def _mean_loss(seeds: list[Row]) -> tuple[float, float]:
    """As in a campaign, a setting that diverged on any seed comes last."""
    return fmean(row.loss for row in seeds), min(row.loss for row in seeds)


def _are_apart(seeds: list[Row]) -> bool:
    losses = [row.loss for row in seeds if math.isfinite(row.loss)]
    return bool(losses) and max(losses) > (1 + _SEED_SPREAD) * min(losses)
