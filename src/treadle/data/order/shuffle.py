"""The order of a source's rows in each epoch. It is a stored format: see `stream.ORDER_VERSION`.

Extents of consecutive rows are permuted, and then the rows within a window of extents, so that
a window is served by a few large reads. Only integer arithmetic of our own decides the order,
never a library's random numbers.
"""

import hashlib
import json
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

_WIDEST_WINDOW = 64
_EXTENTS_IN_MEMORY = 512
_ROUNDS = 6

Words = NDArray[np.uint64]


def derive_key(*parts: int | str) -> int:
    return int.from_bytes(hashlib.sha256(json.dumps(parts).encode()).digest()[:8], "little")


def _mix(values: Words, key: int) -> Words:
    """SplitMix64: one to one, and every output bit depends on every input bit."""
    values = values * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def shuffled(count: int, key: int) -> NDArray[np.intp]:
    """A whole permutation of range(count), for small counts."""
    return _mix(np.arange(count, dtype=np.uint64), key).argsort()


def permute(positions: NDArray[np.int64], count: int, key: int) -> NDArray[np.int64]:
    """Some places of a permutation of range(count) that needs no table: a Feistel network.

    The network permutes a power of four, and is applied again to what lands outside the range.
    """
    half = np.uint64(max(((count - 1).bit_length() + 1) // 2, 1))
    mask = np.uint64((1 << int(half)) - 1)
    keys = [derive_key(key, number) for number in range(_ROUNDS)]
    values = positions.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left, right = values[pending] >> half, values[pending] & mask
        for round_key in keys:
            left, right = right, left ^ (_mix(right, round_key) & mask)
        values[pending] = (left << half) | right
        pending = pending[values[pending] >= count]
    return values.astype(np.int64)


def window_extents(sources: int) -> int:
    """Each source's window is held in memory, so many sources get narrower ones."""
    return min(max(_EXTENTS_IN_MEMORY // sources, 1), _WIDEST_WINDOW)


class Shuffle:
    """The order of `rows` rows, in extents of `extent_rows` and windows of `window` extents."""

    def __init__(self, rows: int, extent_rows: int, window: int, key: int) -> None:
        self.rows, self.extent_rows, self._key = rows, extent_rows, key
        self._extents = -(-rows // extent_rows)
        self._windows = -(-self._extents // window)
        self._window = lru_cache(2)(self._window_rows)

    def locate(self, draw: int) -> tuple[int, int]:
        """The epoch and the row of a source's `draw`-th draw."""
        epoch, window, place = self._find(draw)
        return epoch, int(self._window(epoch, window)[place])

    def unread(self, draw: int) -> tuple[int, range, NDArray[np.int64]]:
        """A draw's epoch, and what is left of it then: the slots of full extents, and more rows."""
        epoch, window, place = self._find(draw)
        full, rows = self.rows // self.extent_rows, self._window(epoch, window)[place:]
        if window < self._windows - 1:
            rows = np.append(rows, np.arange(full * self.extent_rows, self.rows))
        return epoch, range(self._first_slot(window + 1), full), np.sort(rows)

    def extent(self, epoch: int, slot: int) -> int:
        return int(self._extents_in(epoch, np.array([slot]))[0])

    def _find(self, draw: int) -> tuple[int, int, int]:
        """A draw's epoch, its window, and its place there."""
        epoch, offset = divmod(draw, self.rows)
        slot = offset // self.extent_rows
        window = ((slot + 1) * self._windows - 1) // self._extents
        return epoch, window, offset - self._first_slot(window) * self.extent_rows

    def _first_slot(self, window: int) -> int:
        return window * self._extents // self._windows  # The windows are of nearly equal size.

    def _extents_in(self, epoch: int, slots: NDArray[np.int64]) -> NDArray[np.int64]:
        extents = slots.copy()
        if self._windows > 1:
            # A short last extent keeps its slot, so that it shifts no window.
            full = self.rows // self.extent_rows
            moved = extents < full
            extents[moved] = permute(extents[moved], full, derive_key(self._key, epoch))
        return extents

    def _window_rows(self, epoch: int, window: int) -> NDArray[np.int64]:
        slots = np.arange(self._first_slot(window), self._first_slot(window + 1))
        firsts = self._extents_in(epoch, slots) * self.extent_rows
        rows = (firsts[:, None] + np.arange(self.extent_rows)).ravel()
        rows = rows[rows < self.rows]
        return rows[shuffled(len(rows), derive_key(self._key, epoch, window))]
