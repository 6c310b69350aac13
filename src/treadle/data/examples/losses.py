"""Telling what of a source is not trained on, and refusing a run that would lose too much."""

from collections.abc import Sequence
from functools import cache

from treadle.console import warn
from treadle.data.examples.reading import Reading
from treadle.data.examples.tokenized import TokenizedExample
from treadle.errors import InputError
from treadle.recipe.data import Data
from treadle.tables.records import RowLocation

# A small file may lose up to half, since a few blank rows are a large part of it.
_MOST_LOST, _MOST_LOST_OF_FEW, _FEW = 0.2, 0.5, 10
_MOST_NAMED = 12
warn_once = cache(warn)  # One command opens a source several times.


def warn_about_rows(places: Sequence[RowLocation], what: str, reason: str = "") -> None:
    if places := list(dict.fromkeys(places)):
        count = "1 row is" if len(places) == 1 else f"{len(places):,} rows are"
        first = f"{places[0]}: {reason}" if reason else places[0]
        warn_once(f"{count} {what}, first at {first}. `treadle inspect` shows more.")


def unused_parts(reading: Reading) -> list[str]:
    total = len(reading.examples)
    return [
        what if count >= total else f"{what} ({count:,} of {total:,} rows)"
        for what, count in reading.unused.items()
    ]


def warn_about_losses(reading: Reading, items: Sequence[TokenizedExample], seq_len: int) -> None:
    for rows, what in (
        (reading.unusable, "left out as empty or unusable"),
        (reading.unwanted, "left out as marked not to be learned"),
    ):
        warn_about_rows([place for place, _ in rows], what, rows[0][1] if rows else "")
    overlong = [item for item in items if item.length > seq_len]
    too_long = f"longer than data.seq_len ({seq_len})"
    warn_about_rows([i.example.place for i in overlong if len(i.ids)], f"cut short as {too_long}")
    warn_about_rows(
        [i.example.place for i in overlong if not len(i.ids)], f"left out as {too_long}"
    )
    if unused := unused_parts(reading):
        more = f" and {len(unused) - _MOST_NAMED:,} more" if len(unused) > _MOST_NAMED else ""
        warn_once(f"{reading.origin}: not used: {', '.join(unused[:_MOST_NAMED])}{more}.")


def refuse_heavy_loss(reading: Reading, items: Sequence[TokenizedExample], data: Data) -> None:
    """Refuse a source that loses too many rows.

    An answer that is cut short counts as lost: from many such, a model learns not to end.
    """
    longest = max(item.length for item in items)
    too_long = f"an answer ends beyond data.seq_len ({data.seq_len}), and all fit in {longest}"
    overlong = {item.example.place: too_long for item in items if item.length > data.seq_len}
    lost = [*reading.unusable, *overlong.items()]
    total = len(reading.unusable) + len(reading.examples)
    usual = _MOST_LOST_OF_FEW if len(lost) < _FEW else _MOST_LOST
    if len(lost) / total > (usual if data.max_left_out is None else data.max_left_out):
        raise InputError(
            f"{reading.origin}: {len(lost):,} of {total:,} rows would be left out or cut short. "
            f"At {lost[0][0]}, {lost[0][1]}. `treadle inspect` lists them all. To train on the "
            "rest, set data.max_left_out=1."
        )
