"""Telling the weights and the scores in a table of runs from its other numbers."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from treadle.mixture.weights import Array
from treadle.tables.cells import column_key

_SETTING = re.compile(
    r"(\w+_)?(seed|lr|learning_rate|batch_size|seq_len|runtime|timestamp)"
    r"|((n|num|total|train|global)_)?(steps?|iters?|iterations?|epochs?|tokens|params|parameters)"
    r"|index|id|(run|trial|replica|round)(_id)?|total|sum|flops|time|seconds|minutes|hours"
)
_MORE_IS_BETTER = re.compile(r"(?<![a-z])(acc|accuracy|exact_match|contains|f1)(?![a-z])")
_LESS_IS_BETTER = re.compile(r"(?<![a-z])(loss|nll|ppl|perplexity|bpb|bits_per_byte)(?![a-z])")
_ROUNDING = 0.03
"""How far rounded weights may miss their total."""
_MOST_ROWS = 0.8
"""A few mistyped rows do not hide which columns are the weights."""
_MOST_SUBSETS = 50_000


def is_setting(column: str) -> bool:
    """Whether the name is that of a run's setting or counter, such as `seed`."""
    return _SETTING.fullmatch(column_key(column)) is not None


def runs_against(column: str, *, maximize: bool) -> bool:
    """Whether a score's name says that it improves the other way."""
    return bool((_LESS_IS_BETTER if maximize else _MORE_IS_BETTER).search(column_key(column)))


def weight_columns(columns: Sequence[str], values: Array) -> list[str] | None:
    """The columns that add up to one total in each row, or None if none do."""
    values = np.nan_to_num(values)
    unnamed = [at for at, column in enumerate(columns) if not is_setting(column)]
    for whole in (1, 100):
        # A source may be called `seed`, so a setting's name counts only where the sum allows.
        for pool in (unnamed, range(len(columns))):
            small = [at for at in pool if values[:, at].max() <= whole * (1 + _ROUNDING)]
            for kept in _subsets(small):
                if _add_up(values[:, kept], whole):
                    return [columns[at] for at in _without_surplus(kept, values, whole)]
    # Counts of tokens, which may have any total.
    counts = values[:, unnamed]
    if len(unnamed) > 1 and _add_up(counts, float(np.median(counts.sum(axis=1)))):
        return [columns[at] for at in unnamed] if np.ptp(counts, axis=0).all() else None
    return None


def _add_up(weights: Array, total: float) -> bool:
    return bool(np.isclose(weights.sum(axis=1), total, rtol=_ROUNDING).mean() >= _MOST_ROWS)


def _without_surplus(kept: list[int], values: Array, total: float) -> list[int]:
    """A small number, such as a dropout of 0.01, is no weight if the sums are truer without it."""

    def miss(places: list[int]) -> float:
        return float(np.abs(values[:, places].sum(axis=1) - total).mean())

    while len(kept) > 2:
        fewer = min(([at for at in kept if at != one] for one in kept), key=miss)
        if miss(fewer) >= 0.9 * miss(kept) - 1e-9:
            break
        kept = fewer
    return kept


def _subsets(pool: list[int]) -> Iterator[list[int]]:
    """The largest first, so that a tiny source is kept."""
    for size in range(len(pool), 1, -1):
        if math.comb(len(pool), size) > _MOST_SUBSETS or 2 * size < len(pool):
            return
        yield from map(list, itertools.combinations(pool, size))
