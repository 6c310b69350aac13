"""Choosing a source's validation text, and keeping all held-out text out of training.

`prepare` records a hash of each passage. The passages with the lowest hashes are held out, and
every passage with such a hash is cut from every source. Token files from elsewhere have no
hashes, and give their tails; those documents are then looked for in every source that is small
enough to read at start-up.
"""

import filecmp
import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from treadle.data.manifest import read_keys
from treadle.data.token_files import TokenFile
from treadle.data.token_source import Spans, Text
from treadle.errors import InputError

Keys = NDArray[np.uint64]

MOST_DEFAULT_TOKENS = 1 << 20
_FEWEST_DEFAULT_TOKENS = 8192
_WHOLE = 1 << 62
LARGEST_COMPARED_TOKENS = 1 << 25


@dataclass(frozen=True)
class HeldOut:
    """Text that is held out, and what lets it be recognised in other files."""

    text: Text
    keys: Keys = field(default_factory=lambda: np.zeros(0, np.uint64))
    """The hashes of its passages, in rising order."""
    tail: int = _WHOLE
    """How many tokens, at most, it takes from the end of each."""

    @cached_property
    def files_by_likeness(self) -> dict[tuple[int, bytes], list[int]]:
        numbers = defaultdict(list)
        for number in np.unique(self.text.spans[:, 0]).tolist():
            numbers[self.text.files[number].likeness].append(number)
        return numbers


def hold_out_all(text: Text) -> HeldOut:
    keys = [np.zeros(0, np.uint64)]
    for number, _, end in text.spans.tolist():
        if text.files[number].manifest:
            table = _keys(text.files[number])
            keys.append(table[0][table[1] < end])
    return HeldOut(text, np.unique(np.concatenate(keys)))


def hold_out_part(text: Text, fraction: float | None) -> HeldOut:
    """About `fraction` of a source. The default is 1%, but more of a small source."""
    total = text.tokens
    default = min(max(total // 100, min(total // 20, _FEWEST_DEFAULT_TOKENS)), MOST_DEFAULT_TOKENS)
    wanted = default if fraction is None else int(total * fraction)
    if wanted < 2:
        return HeldOut(replace(text, spans=text.spans[:0]))
    if all(file.manifest for file in text.files):
        return _lowest_passages(text, wanted)
    tails = [_tail(text, span, wanted / total) for span in text.spans.tolist()]
    spans = np.array([tail for tail in tails if tail[1] < tail[2]], np.int64).reshape(-1, 3)
    return HeldOut(replace(text, spans=spans))


@dataclass(frozen=True)
class Withheld:
    """All the held-out text of a run."""

    parts: Sequence[HeldOut]

    def cut_from(self, text: Text) -> Text:
        """What remains of a source for training."""
        kept = [np.zeros((0, 3), np.int64)]
        for number, start, end in text.spans.tolist():
            found = [*_cuts(text.files[number], self.parts)]
            if text.tokens <= LARGEST_COMPARED_TOKENS:
                found.append(self._copies(text, number, start, end))
            cuts = np.concatenate([[[end, end]], *found]).clip(start, end)
            cuts = cuts[cuts[:, 0].argsort()]
            starts = np.concatenate([[start], np.maximum.accumulate(cuts[:-1, 1])])
            spans = np.stack([np.full(len(cuts), number), starts, cuts[:, 0]], axis=1)
            kept.append(spans[starts < cuts[:, 0]])
        return replace(text, spans=np.concatenate(kept))

    def _copies(self, text: Text, number: int, start: int, end: int) -> NDArray[np.int64]:
        """The documents in a span that are held out, where no recorded hashes could tell."""
        wanted = self._documents_without_keys
        if text.files[number].manifest is None:
            wanted = self._all_documents
        span = replace(text, spans=np.array([[number, start, end]]))
        copies = [place for place, key in _documents(span) if key in wanted] if wanted else []
        return np.array(copies, np.int64).reshape(-1, 2) + start

    @cached_property
    def _documents_without_keys(self) -> set[bytes]:
        return _document_keys(part.text for part in self.parts if not len(part.keys))

    @cached_property
    def _all_documents(self) -> set[bytes]:
        others = _document_keys(part.text for part in self.parts if len(part.keys))
        return self._documents_without_keys | others


def _document_keys(texts: Iterable[Text]) -> set[bytes]:
    small = (text for text in texts if text.tokens <= LARGEST_COMPARED_TOKENS)
    return {key for text in small for _, key in _documents(text)}


def _documents(text: Text) -> Iterator[tuple[tuple[int, int], bytes]]:
    """Where each document lies in the text, and a hash of its ids. An EOS alone is none."""
    if not text.tokens:
        return
    ids, openings = text.read(0, text.tokens, with_documents=True)
    assert openings is not None
    ends = np.append(openings[1:], len(ids))
    for start, end in np.stack([openings, ends], axis=1)[ends - openings > 1].tolist():
        yield (start, end), hashlib.sha256(ids[start:end].astype("<u4").data).digest()[:8]


def _keys(file: TokenFile) -> Keys:
    return read_keys(file.path.with_suffix(".keys"))


def _cuts(file: TokenFile, held_out: Sequence[HeldOut]) -> Iterable[NDArray[np.int64]]:
    """The stretches of `file` that are held out, as lines of (start, end)."""
    table = _keys(file) if file.manifest else None
    for held in held_out:
        if table is not None and len(held.keys):
            first, last = (table[0].searchsorted(held.keys, side) for side in ("left", "right"))
            copies = last - first
            found = np.repeat(last - copies.cumsum(), copies) + np.arange(copies.sum())
            starts, lengths = table[1:, found].astype(np.int64)
            ends = starts + lengths
            yield np.stack([np.maximum(starts, ends - held.tail), ends], axis=1)
        else:
            for number in held.files_by_likeness.get(file.likeness, ()):
                if _is_copy(file, held.text.files[number]):
                    yield held.text.spans[held.text.spans[:, 0] == number, 1:]


def _is_copy(file: TokenFile, other: TokenFile) -> bool:
    if file.inode == other.inode:
        return True
    is_small = file.tokens <= LARGEST_COMPARED_TOKENS
    return is_small and filecmp.cmp(file.path, other.path, shallow=False)


def _lowest_passages(text: Text, wanted: int) -> HeldOut:
    share = 2 * wanted / text.tokens
    keys, spans = _passages_below(text, share)
    while (spans[:, 2] - spans[:, 1]).sum() < wanted and share < 1:
        share *= 4
        keys, spans = _passages_below(text, share)
    if not len(keys):
        raise InputError(f"{text.files[0].path.parent} has damaged .keys files. Prepare it again.")
    keys, first, copies = np.unique(keys, return_index=True, return_counts=True)
    spans = spans[first]
    lengths = spans[:, 2] - spans[:, 1]
    cost = lengths * copies
    # A passage that makes up much of a small source stays in training, if others can stand in.
    affordable = np.flatnonzero(cost <= max(text.tokens // 5, wanted))
    chosen = affordable[: cost[affordable].cumsum().searchsorted(wanted) + 1]
    if lengths[chosen].sum() >= 2 and 4 * cost[chosen].sum() >= wanted:
        spans = spans[chosen]
        return HeldOut(replace(text, spans=spans[np.lexsort(spans.T[::-1])]), keys[chosen])
    largest = int(cost.argmax())
    tail = max(min(wanted // int(copies[largest]), int(lengths[largest]) // 2), 2)
    number, start, end = spans[largest]
    spans = np.array([[number, max(start, end - tail), end]])
    return HeldOut(replace(text, spans=spans), keys[largest : largest + 1], tail)


def _passages_below(text: Text, share: float) -> tuple[Keys, Spans]:
    """The passages whose hashes lie in the lowest `share` of all possible ones."""
    bound = np.uint64(min(int(share * 2**64), 2**64 - 1))
    keys, spans = [], []
    for number, _, end in text.spans.tolist():
        table = _keys(text.files[number])
        table = table[:, : table[0].searchsorted(bound, "right")]
        tokens = text.files[number].tokens
        if (table[1:] > tokens).any() or (table[1] + table[2] > tokens).any():
            path = text.files[number].path.with_suffix(".keys")
            raise InputError(f"{path} is damaged. Copy or prepare it again.")
        table = np.array(table[:, table[1] < end])
        starts, lengths = table[1:].astype(np.int64)
        keys.append(table[0])
        spans.append(np.stack([np.full(len(starts), number), starts, starts + lengths], axis=1))
    return np.concatenate(keys), np.concatenate(spans)


def _tail(text: Text, span: list[int], fraction: float) -> list[int]:
    """The last part of a file, from the start of a document if one is near."""
    number, start, end = span
    file = text.files[number]
    cut = end - min(round((end - start) * fraction), end - start)
    near = cut + min((end - cut) // 2, 1 << 17)
    starts = file.index.document_starts(cut, near) if file.index and cut < near else []
    starts = starts or (np.flatnonzero(file.read(cut, near) == text.eos_id) + cut + 1).tolist()
    return [number, starts[0] if starts else cut, end]
