"""Finding rows in which a few tokens repeat over and over, as OLMo's instance filter does."""

from dataclasses import replace

import numpy as np

from treadle.data.rows import IGNORED, Ids, Row
from treadle.recipe.data import InstanceFilter


def is_repetitive(tokens: Ids, rule: InstanceFilter) -> bool:
    longest = min(rule.max_period, len(tokens) // rule.max_count)
    for period in range(rule.min_period, longest + 1):
        # In n copies, every token after the first copy equals the one a period before.
        needed, differs = (rule.max_count - 1) * period, tokens[period:] != tokens[:-period]
        if len(differs) - np.count_nonzero(differs) >= needed:
            breaks = np.flatnonzero(np.concatenate([[True], differs, [True]]))
            if np.diff(breaks).max() > needed:
                return True
    return False


def filter_rows(rows: list[Row], rule: InstanceFilter | None) -> list[bool]:
    """Take the targets from the repetitive rows, which keep their places. Says which they are."""
    hits = [is_repetitive(row.tokens, rule) for row in rows] if rule else []
    for at in np.flatnonzero(hits):
        rows[at] = replace(rows[at], targets=np.full_like(rows[at].targets, IGNORED))
    return hits
