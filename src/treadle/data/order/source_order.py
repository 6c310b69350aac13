"""Which tokens a source gives at each draw. It is a stored format: see `stream.ORDER_VERSION`.

When the rows' length changes within an epoch, the rest of that epoch is what has not been read:
first the extents that no window has touched, then the rows left over in the open window. Both
are joined end to end and cut anew, so no token is repeated or skipped. Later epochs cut the
whole source at the new length.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from treadle.data.order.shuffle import Shuffle, derive_key, shuffled
from treadle.data.tokens.token_source import Span, rows_in_extent


@dataclass(frozen=True)
class Place:
    """Where a row lies in its source."""

    epoch: int
    index: int
    seq_len: int | None
    """The length of the rows that `index` counts. None for examples."""
    spans: Sequence[Span] | None = None
    """The positions of a row that was cut anew."""
    read_as: int | None = None
    """The length of the rows with which the epoch of `spans` began, whose extents they follow."""


@dataclass(frozen=True)
class _Unread:
    """`size` positions: pieces of `parent`, or of the source, joined end to end."""

    size: int
    piece_size: int
    start_of: Callable[[int], int]
    parent: "_Unread | None" = None
    is_left_over: bool = False

    def spans(self, start: int, end: int) -> Iterator[Span]:
        end, size = min(end, self.size), self.piece_size
        if start < end:
            for piece in range(start // size, -(-end // size)):
                shift = self.start_of(piece) - piece * size
                low, high = max(start, piece * size) + shift, min(end, (piece + 1) * size) + shift
                yield from self.parent.spans(low, high) if self.parent else [(low, high)]

    def after(self, start: int) -> "_Unread":
        size = self.size - start
        return _Unread(size, size, lambda _: start, self, self.is_left_over)

    def of_rows(self, rows: NDArray[np.int64], seq_len: int) -> "_Unread":
        """`rows` rise, so that neighbours stay together, and only the last can be short."""
        missing = max((int(rows[-1]) + 1) * seq_len - self.size, 0)
        size = len(rows) * seq_len - missing
        return _Unread(size, seq_len, lambda at: int(rows[at]) * seq_len, self, is_left_over=True)


@dataclass(frozen=True)
class _Cut:
    """The draws from `first_draw` on: `rest`, which ends an epoch, and then whole epochs."""

    first_draw: int
    seq_len: int
    shuffle: Shuffle
    whole_epoch: int = 0
    """The first of those."""
    rest: Sequence[_Unread] = ()
    read_as: int | None = None

    def find(self, draw: int) -> tuple[int | None, int]:
        """Which part of `rest` a draw is from, and its number there; else that in `shuffle`."""
        draw -= self.first_draw
        for part, unread in enumerate(self.rest):
            if draw < self.rows_in(unread):
                return part, draw
            draw -= self.rows_in(unread)
        return None, self.whole_epoch * self.shuffle.rows + draw

    def rows_in(self, unread: _Unread) -> int:
        return -(-unread.size // self.seq_len)


class SourceOrder:
    """`layout` has a source's `rows`, `extent_rows` and `window`; for text, its `seq_len` and
    `positions` too.
    """

    def __init__(self, layout: Mapping[str, int], key: int) -> None:
        self._key, self._window = key, layout["window"]
        self._positions = layout.get("positions", 0)
        shuffle = Shuffle(layout["rows"], layout["extent_rows"], self._window, key)
        self._cuts = [_Cut(0, layout.get("seq_len", 0), shuffle)]
        self._shuffled = lru_cache(2)(shuffled)

    def locate(self, draw: int) -> Place:
        cut = self._cut(draw)
        part, number = cut.find(draw)
        if part is None:
            return Place(*cut.shuffle.locate(number), cut.seq_len or None)
        first, order = self._window_of(cut, part, number)
        start = (first + int(order[number - first])) * cut.seq_len
        spans = list(cut.rest[part].spans(start, start + cut.seq_len))
        index = spans[0][0] // cut.seq_len if spans else cut.shuffle.rows - 1
        return Place(cut.whole_epoch - 1, index, cut.seq_len, spans, cut.read_as)

    def epochs(self, draws: int) -> float:
        """How often this many draws have gone through the source."""
        cut = self._cut(draws)
        part, number = cut.find(draws)
        if part is None:
            return number / cut.shuffle.rows
        left = sum(unread.size for unread in cut.rest[part:]) - number * cut.seq_len
        return cut.whole_epoch - left / self._positions

    def patched_rows(self, draws: int) -> int:
        """How many of this many draws are rows that were joined from shorter, left-over ones."""
        count, ends = 0, [*(cut.first_draw for cut in self._cuts[1:]), draws]
        for at, (cut, end) in enumerate(zip(self._cuts, ends, strict=True)):
            is_longer = any(earlier.seq_len < cut.seq_len for earlier in self._cuts[:at])
            first = cut.first_draw
            for unread in cut.rest:
                if is_longer and unread.is_left_over:
                    count += max(min(cut.rows_in(unread), min(end, draws) - first), 0)
                first += cut.rows_in(unread)
        return count

    def recut(self, draw: int, seq_len: int | None) -> None:
        """From `draw` on, rows have this length; with None, the layout's. Examples keep theirs."""
        cut, seq_len = self._cuts[-1], seq_len or self._cuts[0].seq_len
        if not self._positions or seq_len == cut.seq_len:
            return
        part, number = cut.find(draw)
        if part is None:
            epoch, read_as = -(-number // cut.shuffle.rows), cut.seq_len
            rest = self._rest_of_epoch(cut, number) if number % cut.shuffle.rows else []
        else:
            epoch, read_as = cut.whole_epoch, cut.read_as or cut.seq_len
            rest = self._rest_of_rest(cut, part, number)
        rows = -(-self._positions // seq_len)
        shuffle = Shuffle(rows, rows_in_extent(seq_len), self._window, self._key)
        rest = [unread for unread in rest if unread.size > 0]
        self._cuts.append(_Cut(draw, seq_len, shuffle, epoch, rest, read_as))

    def _cut(self, draw: int) -> _Cut:
        return self._cuts[bisect_right(self._cuts, draw, key=lambda cut: cut.first_draw) - 1]

    def _rest_of_epoch(self, cut: _Cut, number: int) -> list[_Unread]:
        source = _Unread(self._positions, self._positions, lambda _: 0)
        epoch, slots, rows = cut.shuffle.unread(number)
        size = cut.shuffle.extent_rows * cut.seq_len

        @lru_cache(2 * self._window)
        def start_of(piece: int) -> int:
            return cut.shuffle.extent(epoch, slots[piece]) * size

        untouched = _Unread(len(slots) * size, size, start_of, source)
        return [untouched, source.of_rows(rows, cut.seq_len)]

    def _rest_of_rest(self, cut: _Cut, part: int, number: int) -> list[_Unread]:
        unread, *later = cut.rest[part:]
        first, order = self._window_of(cut, part, number)
        if number == first:
            return [unread.after(first * cut.seq_len), *later]
        left_over = unread.of_rows(first + np.sort(order[number - first :]), cut.seq_len)
        return [unread.after((first + len(order)) * cut.seq_len), *later, left_over]

    def _window_of(self, cut: _Cut, part: int, number: int) -> tuple[int, NDArray[np.intp]]:
        """The first row of a draw's window in the rest, and the order of the window's rows."""
        size = self._window * rows_in_extent(cut.seq_len)
        first = number - number % size
        count = min(size, cut.rows_in(cut.rest[part]) - first)
        key = derive_key(self._key, "rest", cut.first_draw, part, first)
        return first, self._shuffled(count, key)
