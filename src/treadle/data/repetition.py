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


def filtered(row: Row, rule: InstanceFilter | None) -> Row:
    """A repetitive row keeps its place in the batch, and loses its targets."""
    if rule is None or not is_repetitive(row.tokens, rule):
        return row
    return replace(row, targets=np.full_like(row.targets, IGNORED))
