"""Finding the header among the first rows of a table, below any titles."""

from collections import Counter
from collections.abc import Callable, Sequence

HEADER_ROWS = 50
"""The header must be among this many first rows."""

HeaderTest = Callable[[Sequence[str]], bool]


def named_header(rows: list[list[str]], is_header: HeaderTest | None) -> int | None:
    passing = (i for i, row in enumerate(rows[:HEADER_ROWS]) if is_header and is_header(row))
    return next(passing, None)


def find_header(rows: list[list[str]], is_header: HeaderTest | None) -> int:
    """The first row that passes `is_header`, else the first as wide as the table."""
    if (named := named_header(rows, is_header)) is not None:
        return named
    head = rows[:HEADER_ROWS]
    widths = [max((i + 1 for i, cell in enumerate(row) if cell), default=0) for row in head]
    counts = Counter(width for width in widths if width)
    usual = max(counts, key=lambda width: (counts[width], width), default=0)
    for index, row in enumerate(head):
        filled = sum(map(bool, row))
        if widths[index] >= usual and filled >= max(usual - 1, min(usual, 2)):
            return index
    return next((index for index, width in enumerate(widths) if width >= usual), 0)
