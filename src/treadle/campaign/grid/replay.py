"""Running a policy against a table of recorded results."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from treadle.campaign.grid.metric import Metric
from treadle.campaign.grid.policies import Policy
from treadle.campaign.grid.progress import Progress
from treadle.campaign.grid.simulation import simulate
from treadle.campaign.grid.space import Point, Space
from treadle.errors import InputError
from treadle.reports.tables import undefused
from treadle.sections.fields import parse_count
from treadle.tables.cells import cell_text, find_column
from treadle.tables.numbers import has_decimal_comma, number_text
from treadle.tables.records import Record, read_table

_DIVERGED = ("nan", "inf", "infinity", "diverged")


def replay(space: Space, policy: Policy, table: Path) -> Progress:
    recorded, outside = read_losses(space, table)
    hint = f" Rows outside the grid are passed over, such as {outside}." if outside else ""

    def look_up(point: Point) -> float:
        if point not in recorded:
            raise InputError(
                f"{table} has no result for {space.describe(point)}, which the policy "
                f"{policy.name} asks for. Add the row, or choose a policy that asks for less.{hint}"
            )
        return recorded[point]

    return simulate(space, policy, look_up)


def read_losses(space: Space, path: Path) -> tuple[dict[Point, float], str | None]:
    """The table's rows that lie in the space, and a description of the first that does not."""
    names = [*space.grid, "seed", "horizon", space.metric.name]
    table = read_table(path, lambda row: all(find_column(row, name) for name in names))
    if not table.records:
        raise InputError(f"{path} has no rows of results.")
    columns = [column for name in names if (column := table.column(name))]
    if len(columns) < len(names):
        missing = next(name for name in names if not table.column(name))
        raise InputError(f"{path} has no column '{missing}'. It needs {', '.join(names)}.")
    *axes, loss_column = columns
    points = {
        _spellings([*space.settings[p.setting].values(), p.seed, space.horizons[p.horizon]]): p
        for p in space.points()
    }
    losses: dict[Point, float] = {}
    outside = None
    for record in table.records:
        cells = [record.values.get(axis) for axis in axes]
        point = points.get(_spellings(cells))
        if point is None and outside is None:
            shown = (
                f"{axis} '{cell_text(cell)[:40]}'" for axis, cell in zip(axes, cells, strict=True)
            )
            outside = f"{record.unit} {record.number} ({', '.join(shown)})"
        if point is None or (loss := _cost(record, loss_column, space.metric)) is None:
            continue
        if losses.setdefault(point, loss) != loss:
            raise InputError(
                f"{record.place}: {space.describe(point)} has another loss in an earlier row. "
                "Keep one; if they differ in a further column, add its key to the grid."
            )
    return losses, outside


def _number(value: Any) -> float | None:
    text = number_text(value)
    if has_decimal_comma(text):
        text = text.replace(",", ".")
    for parse in (int, float, parse_count):
        with suppress(ValueError):
            return parse(text)
    return None


def _spellings(values: Sequence[Any]) -> tuple[float | str, ...]:
    """The same for a grid's values and for a table's cells that mean them."""
    return tuple(map(_spelling, values))


def _spelling(value: Any) -> float | str:
    if (number := _number(value)) is not None:
        # Spreadsheets keep 15 digits.
        return float(f"{number:.12g}") if isinstance(number, float) else number
    text = undefused(cell_text(value).strip())
    if text.lower() in ("true", "false", "null", "none", ""):
        return text.lower() if text.lower() in ("true", "false") else "null"
    with suppress(ValueError, RecursionError):
        return json.dumps(json.loads(text), sort_keys=True)
    return text


def _cost(record: Record, column: str, metric: Metric) -> float | None:
    """A cell's score as a cost, or None if it is blank."""
    value = record.values.get(column)
    text = "" if value is None else str(value).strip()
    if text.lower() in _DIVERGED:
        return math.inf
    if not text:
        return None
    loss = _number(text.replace(",", "."))  # No loss runs into the thousands.
    if loss is None or not math.isfinite(loss) or (loss < 0 and not metric.task):
        raise InputError(
            f"{record.place}: {metric.name} is '{text[:40]}'. "
            "Write a number, `diverged`, or nothing."
        )
    return metric.cost(loss)
