"""Choosing a source's validation text, and keeping all held-out text out of training.

`prepare` records a hash of each passage. The passages with the lowest hashes are held out, and
every passage with such a hash is cut from every source. Token files from elsewhere have no
hashes, and give their tails.
"""

import filecmp
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from treadle.data.manifest import read_keys
from treadle.data.token_files import TokenFile
from treadle.data.token_source import Spans, Text

Keys = NDArray[np.uint64]

MOST_DEFAULT_TOKENS = 1 << 20
_FEWEST_DEFAULT_TOKENS = 8192
_WHOLE = 1 << 62
_LARGEST_COMPARED_TOKENS = 1 << 25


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


def without(text: Text, held_out: Sequence[HeldOut]) -> Text:
    """What remains of a source for training."""
    kept = [np.zeros((0, 3), np.int64)]
    for number, start, end in text.spans.tolist():
        cuts = np.concatenate([[[end, end]], *_cuts(text.files[number], held_out)]).clip(start, end)
        cuts = cuts[cuts[:, 0].argsort()]
        starts = np.concatenate([[start], np.maximum.accumulate(cuts[:-1, 1])])
        spans = np.stack([np.full(len(cuts), number), starts, cuts[:, 0]], axis=1)
        kept.append(spans[starts < cuts[:, 0]])
    return replace(text, spans=np.concatenate(kept))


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
    is_small = file.tokens <= _LARGEST_COMPARED_TOKENS
    return is_small and filecmp.cmp(file.path, other.path, shallow=False)


def _lowest_passages(text: Text, wanted: int) -> HeldOut:
    share = 2 * wanted / text.tokens
    keys, spans = _passages_below(text, share)
    while (spans[:, 2] - spans[:, 1]).sum() < wanted and share < 1:
        share *= 4
        keys, spans = _passages_below(text, share)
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
