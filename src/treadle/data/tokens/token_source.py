"""Rows of text, cut from stretches of token files that are joined end to end."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.data.rows import IGNORED, Ids, Row
from treadle.data.tokens.token_files import TokenFile, content_digest
from treadle.files import json_sha256

Spans = NDArray[np.int64]
"""Lines of (file, start, end), in rising order and without overlap."""
Span = tuple[int, int]
"""The positions of a text from one up to another."""

EXTENT_TOKENS = 160 * 1024
"""Part of the stored order. At 16 bits an extent is one read of 320 KiB."""
_GAP_TOKENS = 32 * 1024  # Reading across a smaller gap is cheaper than a second read.
Extent = tuple[NDArray[Any], Ids | None, NDArray[np.bool_] | None]
"""Ids, the offsets among them where documents begin, and which of them get no loss."""


@dataclass(frozen=True)
class Text:
    """A source's token files, and the stretches of them that count."""

    files: Sequence[TokenFile]
    spans: Spans
    digest: str
    eos_id: int | None
    origins: Sequence[Path] = ()
    """The raw files, if the tokens are the cache's."""

    @classmethod
    def whole(cls, files: Sequence[TokenFile], eos_id: int | None) -> "Text":
        spans = np.array([(at, 0, file.tokens) for at, file in enumerate(files)], np.int64)
        return cls(files, spans.reshape(-1, 3), content_digest(files), eos_id)

    @cached_property
    def _bounds(self) -> Ids:
        return np.concatenate([[0], (self.spans[:, 2] - self.spans[:, 1]).cumsum()])

    @property
    def tokens(self) -> int:
        return int(self._bounds[-1])

    def mean_document_tokens(self) -> float:
        """A document's mean length: exact with an index, else estimated from samples' EOS."""
        return sum(file.tokens for file in self.files) / max(sum(map(self._count, self.files)), 1)

    def _count(self, file: TokenFile) -> float:
        if file.index:
            return file.index.documents
        return file.tokens * float(np.mean(np.concatenate(file.samples()) == self.eos_id))

    def read(
        self, start: int, end: int, *, with_documents: bool
    ) -> tuple[NDArray[Any], Ids | None]:
        """The ids in [start, end), and if asked the offsets among them where documents begin."""
        pieces, openings = [], []
        for number, spans in self._reads(start, end):
            file, first = self.files[number], spans[0][0]
            ids = file.read(first, spans[-1][1])
            pieces += [ids[low - first : high - first] for low, high in spans]
            if with_documents:
                opens = self._opens(file, ids, first)
                for low, high in spans:
                    openings.append(opens[low - first : high - first])
                    # Text on either side of a gap does not belong together.
                    openings[-1][0] = True
        joined = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        return joined, np.flatnonzero(np.concatenate(openings)) if with_documents else None

    def _opens(self, file: TokenFile, ids: NDArray[Any], first: int) -> NDArray[np.bool_]:
        opens = np.zeros(len(ids), bool)
        if file.index:
            starts = file.index.document_starts(first, first + len(ids))
            opens[np.array(starts, np.int64) - first] = True
        if file.manifest is None:
            # Where BOS and EOS are one token, the one that opens a document does not close it.
            opens[1:] |= (ids[:-1] == self.eos_id) & ~opens[:-1]
        return opens

    def _reads(self, start: int, end: int) -> Iterator[tuple[int, list[tuple[int, int]]]]:
        """The stretches that make up [start, end), in groups that one read each serves."""
        first = int(self._bounds.searchsorted(start, "right")) - 1
        spans = self.spans[first : self._bounds.searchsorted(end, "left")].tolist()
        spans[0][1] += start - int(self._bounds[first])
        spans[-1][2] -= int(self._bounds[first + len(spans)]) - end
        current, group = spans[0][0], [(spans[0][1], spans[0][2])]
        for number, low, high in spans[1:]:
            if number != current or low - group[-1][1] > _GAP_TOKENS:
                yield current, group
                current, group = number, []
            group.append((low, high))
        yield current, group


def rows_in_extent(seq_len: int) -> int:
    return -(-EXTENT_TOKENS // seq_len)


class TokenSource:
    """Row i is the `seq_len` tokens from i * seq_len on, so that each token is a target once.

    For training, `window` large extents are kept in memory, and the last row is padded, which
    keeps every batch the same shape. Without a window, rows are read one by one and the last is
    short. `read` replaces the plain reading of a stretch, to leave some tokens without loss.
    """

    def __init__(
        self,
        text: Text,
        seq_len: int,
        *,
        masking: bool,
        window: int | None,
        read: Callable[[Text, int, int], Extent] | None = None,
    ) -> None:
        self.text, self.seq_len = text, seq_len
        self.token_count = text.tokens
        self._rows = max(-(-(self.token_count - 1) // seq_len), 0)
        self.extent_rows = rows_in_extent(seq_len) if window else 1
        self._masking, self._padded = masking, window is not None
        self._window, self._read = window, read
        read = read or partial(_read_plainly, with_documents=masking)
        extent = partial(_read_extent, read, text, self.extent_rows * seq_len)
        self._extent = lru_cache(window or 1)(extent)

    @cached_property
    def fingerprint(self) -> str:
        spans = hashlib.sha256(self.text.spans.tobytes()).hexdigest()
        boundaries = [self.text.eos_id] if self._masking else None
        return json_sha256([self.text.digest, spans, self.seq_len, boundaries])

    def __len__(self) -> int:
        return self._rows

    def row(self, index: int) -> Row:
        if not 0 <= index < self._rows:
            raise IndexError(index)
        extent, place = divmod(index, self.extent_rows)
        ids, openings, without_loss = self._extent(extent)
        start = place * self.seq_len
        window = ids[start : start + self.seq_len + 1].astype(np.int64)
        tokens, targets = window[:-1], window[1:]
        if without_loss is not None:
            targets = np.where(without_loss[start + 1 : start + len(window)], IGNORED, targets)
        starts = None
        if self._masking and openings is not None:
            low, high = openings.searchsorted([start + 1, start + len(tokens)])
            starts = openings[low:high] - start
        if self._padded and (missing := self.seq_len - len(tokens)):
            tokens = np.pad(tokens, (0, missing))
            targets = np.pad(targets, (0, missing), constant_values=IGNORED)
        return Row(tokens, targets, starts)

    def cut(self, seq_len: int, window: int) -> "TokenSource":
        """The same text in rows of this length, with this many extents in memory."""
        if (seq_len, window) == (self.seq_len, self._window):
            return self
        masking = self._masking
        return TokenSource(self.text, seq_len, masking=masking, window=window, read=self._read)

    def joined(self, spans: Sequence[Span], seq_len: int) -> Row:
        """A padded row of these positions. Each keeps its own target, and a gap ends a document."""
        tokens, targets = np.zeros(seq_len, np.int64), np.full(seq_len, IGNORED, np.int64)
        opens = np.zeros(seq_len + 1, bool)
        size, at, previous = self.extent_rows * self.seq_len, 0, None
        for start, end in spans:
            opens[at] |= start != previous
            for extent in range(start // size, -(-end // size)):
                ids, openings, without_loss = self._extent(extent)
                low, high = max(start - extent * size, 0), min(end - extent * size, size)
                here, following = slice(at, at + high - low), slice(low + 1, high + 1)
                tokens[here], targets[here] = ids[low:high], ids[following]
                if without_loss is not None:
                    targets[here][without_loss[following]] = IGNORED
                if openings is not None:
                    opens[openings[(openings > low) & (openings <= high)] - low + at] = True
                at = here.stop
            previous = end
        return Row(tokens, targets, np.flatnonzero(opens[1:at]) + 1 if self._masking else None)


def _read_plainly(text: Text, start: int, end: int, *, with_documents: bool) -> Extent:
    return *text.read(start, end, with_documents=with_documents), None


def _read_extent(
    read: Callable[[Text, int, int], Extent], text: Text, size: int, extent: int
) -> Extent:
    return read(text, extent * size, min((extent + 1) * size + 1, text.tokens))
