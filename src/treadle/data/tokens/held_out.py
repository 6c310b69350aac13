"""Choosing a source's validation text, and keeping all held-out text out of training.

`prepare` records a hash of each passage. The passages with the lowest hashes are held out, and
every passage with such a hash is cut from every source. Token files from elsewhere have no
hashes, and give their tails. Those documents are cut from every source that is small enough to
read at start-up, and any copy that remains is found as rows are read, and gets no loss.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from treadle.data.tokens.copies import Copies
from treadle.data.tokens.manifest import read_keys
from treadle.data.tokens.token_files import TokenFile
from treadle.data.tokens.token_source import Spans, Text
from treadle.errors import InputError
from treadle.files import file_sha256

Keys = NDArray[np.uint64]
_Taken = tuple[TokenFile, list[NDArray[np.int64]]]
"""A file, and the stretches that are held out of it."""

MOST_DEFAULT_TOKENS = 1 << 20
_FEWEST_DEFAULT_TOKENS = 8192
_MOST_DEFAULT_PASSAGES = 1024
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


def hold_out_all(text: Text) -> HeldOut:
    keys = [np.zeros(0, np.uint64)]
    for number, _, end in text.spans.tolist():
        if text.files[number].manifest:
            table = _keys(text.files[number])
            keys.append(table[0][table[1] < end])
    return HeldOut(text, np.unique(np.concatenate(keys)))


def hold_out_part(text: Text, fraction: float | None, *, by_passages: bool = False) -> HeldOut:
    """About `fraction` of a source. The default is 1%, but more of a small source."""
    if by_passages and fraction != 0 and all(file.manifest for file in text.files):
        passages = sum(_keys(text.files[number]).shape[1] for number in text.spans[:, 0])
        if (held := _counted_passages(text, passages, fraction)) is not None:
            return held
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
            found = [*self._cuts(text.files[number])]
            if text.tokens <= LARGEST_COMPARED_TOKENS:
                found.append(self._copies(text, number, start, end))
            cuts = np.concatenate([[[end, end]], *found]).clip(start, end)
            cuts = cuts[cuts[:, 0].argsort()]
            starts = np.concatenate([[start], np.maximum.accumulate(cuts[:-1, 1])])
            spans = np.stack([np.full(len(cuts), number), starts, cuts[:, 0]], axis=1)
            kept.append(spans[starts < cuts[:, 0]])
        return replace(text, spans=np.concatenate(kept))

    def copies_in(self, text: Text) -> Copies | None:
        """What finds the held-out text that no recorded hash has cut from a source."""
        if not all(file.manifest for file in text.files):
            return self._of_all.copies
        return self._without_keys.copies

    def _cuts(self, file: TokenFile) -> Iterator[NDArray[np.int64]]:
        """The stretches of `file` that are held out, as lines of (start, end)."""
        if file.manifest is None:
            yield from self._of_all.spans_in(file)
            return
        yield from self._without_keys.spans_in(file)
        (keys, tails), table = self._keys, _keys(file)
        if len(keys):
            found = _find(keys, table[0])
            starts, lengths = table[1:, found].astype(np.int64)
            tail = tails[keys.searchsorted(table[0, found]).clip(max=len(keys) - 1)]
            yield np.stack([starts + np.maximum(lengths - tail, 0), starts + lengths], axis=1)

    @cached_property
    def _keys(self) -> tuple[Keys, NDArray[np.int64]]:
        """The hashes of all held-out passages in rising order, and the tail that each gives."""
        keys = np.concatenate([np.zeros(0, np.uint64), *(part.keys for part in self.parts)])
        tails = np.array([part.tail for part in self.parts], np.int64)
        tails = tails.repeat([len(part.keys) for part in self.parts])
        order = np.lexsort([-tails, keys])
        keys, first = np.unique(keys[order], return_index=True)
        return keys, tails[order][first]

    @cached_property
    def _of_all(self) -> "_Texts":
        return _Texts([part.text for part in self.parts])

    @cached_property
    def _without_keys(self) -> "_Texts":
        return _Texts([part.text for part in self.parts if not len(part.keys)])

    def _copies(self, text: Text, number: int, start: int, end: int) -> NDArray[np.int64]:
        """The documents in a span that are held out, where no recorded hashes could tell."""
        wanted = (self._without_keys if text.files[number].manifest else self._of_all).documents
        span = replace(text, spans=np.array([[number, start, end]]))
        copies = [place for place, key in _documents(span) if key in wanted] if wanted else []
        return np.array(copies, np.int64).reshape(-1, 2) + start


class _Texts:
    """Held-out texts, indexed so that a look-up does not grow with their number."""

    def __init__(self, texts: Sequence[Text]) -> None:
        self._texts = [text for text in texts if text.tokens]
        self.copies = Copies(self._texts) if self._texts else None
        self._by_content: dict[tuple[int, bytes], dict[str, list[NDArray[np.int64]]]] = {}

    @cached_property
    def documents(self) -> set[bytes]:
        small = (text for text in self._texts if text.tokens <= LARGEST_COMPARED_TOKENS)
        return {key for text in small for _, key in _documents(text)}

    def spans_in(self, file: TokenFile) -> list[NDArray[np.int64]]:
        """The stretches that are held out of `file`, or of a small file that it is a copy of."""
        alike = self._by_quick_hash.get(file.quick_hash, {}) if self._texts else {}
        if file.tokens > LARGEST_COMPARED_TOKENS or alike.keys() <= {file.inode}:
            return alike.get(file.inode, (file, []))[1]
        if file.quick_hash not in self._by_content:
            by_content = self._by_content[file.quick_hash] = defaultdict(list)
            for other, spans in alike.values():
                by_content[file_sha256(other.path)] += spans
        return self._by_content[file.quick_hash].get(file_sha256(file.path), [])

    @cached_property
    def _by_quick_hash(self) -> dict[tuple[int, bytes], dict[tuple[int, int], _Taken]]:
        found: dict[tuple[int, bytes], dict[tuple[int, int], _Taken]] = defaultdict(dict)
        for text in self._texts:
            numbers, firsts = np.unique(text.spans[:, 0], return_index=True)
            for number, spans in zip(numbers, np.split(text.spans[:, 1:], firsts[1:]), strict=True):
                file = text.files[number]
                found[file.quick_hash].setdefault(file.inode, (file, []))[1].append(spans)
        return found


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


def _find(keys: Keys, table: Keys) -> NDArray[np.int64]:
    """Where `table` holds one of `keys`. Both rise, and the shorter is sought in the longer."""
    table = table[: table.searchsorted(keys[-1], "right")]
    if len(table) < len(keys):
        return np.flatnonzero(keys.searchsorted(table) < keys.searchsorted(table, "right"))
    first, last = (table.searchsorted(keys, side) for side in ("left", "right"))
    copies = last - first
    firsts: NDArray[np.int64] = np.repeat(last - copies.cumsum(), copies)
    return firsts + np.arange(len(firsts))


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


def _counted_passages(text: Text, passages: int, fraction: float | None) -> HeldOut | None:
    """No count of tokens enters, so any tokenizer gives the same. None if nothing would be left."""
    default = min(max(passages // 100, min(passages // 20, 32)), _MOST_DEFAULT_PASSAGES)
    wanted = max(1, default if fraction is None else int(passages * fraction))
    share = 2 * wanted / max(1, passages)
    keys, spans = _passages_below(text, share)
    while len(np.unique(keys)) <= wanted and share < 1:
        share *= 4
        keys, spans = _passages_below(text, share)
    keys, first = np.unique(keys, return_index=True)
    if len(keys) <= wanted:
        return None
    spans = spans[first[:wanted]]
    return HeldOut(replace(text, spans=spans[np.lexsort(spans.T[::-1])]), keys[:wanted])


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
