"""Recognising held-out text among the tokens that a row is cut from, without a scan."""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from treadle.console import warn
from treadle.data.rows import Ids
from treadle.data.tokens.token_source import Extent, Text

BLOCK = 512
"""A document of fewer tokens is recognised whole. A longer one is, by blocks of this size."""
_READ_TOKENS = 1 << 18
_BASE = 0x9E3779B97F4A7C15  # Odd, so that its powers can be divided by.

Hashes = NDArray[np.uint64]


class Copies:
    """The copies of some held-out texts. Those are read when the first row is."""

    def __init__(self, held_out: Sequence[Text]) -> None:
        self._held_out, self._has_told = held_out, False

    def among(self, text: Text, start: int, end: int) -> Extent:
        """The ids in [start, end), where documents begin among them, and which ids are copies."""
        stretch = _Stretch(text, max(start - BLOCK, 0), min(end + BLOCK, text.tokens))
        size = len(stretch.ids)
        blocks = np.flatnonzero(self._are_held_out(stretch.blocks()))
        firsts, ends = stretch.short_documents()
        whole = self._are_held_out(stretch.hashes(firsts, ends))
        is_copy = np.zeros(size, bool)
        if len(blocks) or whole.any():
            opened = np.bincount(np.append(blocks, firsts[whole]), minlength=size + 1)
            closed = np.bincount(np.append(blocks + BLOCK, ends[whole]), minlength=size + 1)
            is_copy = (opened - closed).cumsum()[:size] > 0
        low, high = start - stretch.start, end - stretch.start
        has_copies = is_copy[low:high].any()
        if has_copies and not self._has_told:
            self._has_told = True
            warn(f"{text.files[0].path.parent} holds copies of held-out text. They get no loss.")
        openings = stretch.openings[(stretch.openings >= low) & (stretch.openings < high)]
        return stretch.ids[low:high], openings - low, is_copy[low:high] if has_copies else None

    def _are_held_out(self, hashes: Hashes) -> NDArray[np.bool_]:
        known, sieve, shift = self._table
        found: NDArray[np.bool_] = sieve[(hashes >> shift).view(np.int64)]
        rest = hashes[found]
        found[found] = known.searchsorted(rest) < known.searchsorted(rest, "right")
        return found

    @cached_property
    def _table(self) -> tuple[Hashes, NDArray[np.bool_], np.uint64]:
        """The hashes in order, and a sieve by their first bits that spares most searches."""
        found = (hashes for text in self._held_out for hashes in _held_out_hashes(text))
        known = np.unique(np.concatenate([np.zeros(0, np.uint64), *found]))
        bits = min(len(known).bit_length() + 6, 26)
        sieve, shift = np.zeros(1 << bits, bool), np.uint64(64 - bits)
        sieve[known >> shift] = True
        return known, sieve, shift


def _held_out_hashes(text: Text) -> Iterator[Hashes]:
    """The hashes of short documents, and of blocks that together cover each longer one."""
    for start in range(0, text.tokens, _READ_TOKENS):
        stretch = _Stretch(text, start, min(start + _READ_TOKENS + 2 * BLOCK, text.tokens))
        firsts, ends = stretch.short_documents()
        yield stretch.hashes(firsts, ends)
        firsts, ends = stretch.documents()
        for first, end in np.stack([firsts, ends], axis=1)[ends - firsts >= BLOCK].tolist():
            blocks = np.append(np.arange(first, end - BLOCK, BLOCK), end - BLOCK)
            yield stretch.hashes(blocks, blocks + BLOCK)


class _Stretch:
    """Some of a text's tokens, with a polynomial hash that is the same wherever ids lie."""

    def __init__(self, text: Text, start: int, end: int) -> None:
        self.ids, openings = text.read(start, end, with_documents=True)
        assert openings is not None
        self.start, self.openings = start, openings
        self._is_cut = start > 0, end < text.tokens
        powers, self._inverses = _powers(1 << len(self.ids).bit_length())
        self._sums = np.zeros(len(self.ids) + 1, np.uint64)
        terms = (self.ids.astype(np.uint64) + 1) * powers[1 : len(self.ids) + 1]
        terms.cumsum(out=self._sums[1:])

    def hashes(self, firsts: Ids, ends: Ids) -> Hashes:
        return (self._sums[ends] - self._sums[firsts]) * self._inverses[firsts]

    def blocks(self) -> Hashes:
        """The hash of the block that begins at each position."""
        sums = self._sums[BLOCK:] - self._sums[:-BLOCK]
        return sums * self._inverses[: len(sums)]

    def documents(self) -> tuple[Ids, Ids]:
        return self.openings, np.append(self.openings[1:], len(self.ids))

    def short_documents(self) -> tuple[Ids, Ids]:
        """The documents that lie wholly in the stretch. An EOS alone is none."""
        firsts, ends = self.documents()
        chosen = (ends - firsts > 1) & (ends - firsts < BLOCK)
        chosen[0] &= not self._is_cut[0]
        chosen[-1] &= not self._is_cut[1]
        return firsts[chosen], ends[chosen]


@lru_cache
def _powers(count: int) -> tuple[Hashes, Hashes]:
    """The powers of the base and of its inverse, modulo 2**64."""
    factors = np.array([[_BASE], [pow(_BASE, -1, 1 << 64)]], np.uint64).repeat(count, axis=1)
    factors[:, 0] = 1
    powers, inverses = factors.cumprod(axis=1)
    return powers, inverses
