"""How much of each target also stands in the pool, where a search would reward memorising it."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from treadle.data.rows import Ids, Source

PASSAGE_BYTES = 64
"""About thirteen English words, the usual length in checks for contamination."""
_BLOCK_TOKENS = 1 << 18
_FILTER_BITS = 26
Hashes = NDArray[np.uint64]


@dataclass(frozen=True)
class Overlap:
    passage_tokens: int
    found: dict[str, dict[str, float]]
    """By target and then source: the share of the target's distinct passages that stand there."""
    found_anywhere: dict[str, float]
    scanned: dict[str, float]
    """The share of each source that was searched."""


def passage_length(bytes_per_token: float) -> int:
    """The power of two that comes nearest to PASSAGE_BYTES."""
    return int(2 ** round(math.log2(max(4.0, PASSAGE_BYTES / bytes_per_token))))


def measure_overlap(
    targets: Mapping[str, Sequence[Ids]],
    sources: Mapping[str, Source],
    length: int,
    max_tokens: int | None = None,
) -> Overlap:
    """Look for every run of `length` tokens, in at most about `max_tokens` of each source."""
    passages = {name: _distinct(_hashes(ids, length) for ids in t) for name, t in targets.items()}
    wanted = _distinct(passages.values())
    # Nearly every passage of the pool is turned away by this table, without a search.
    shift = np.uint64(64 - _FILTER_BITS)
    possible = np.zeros(1 << _FILTER_BITS, dtype=bool)
    possible[wanted >> shift] = True
    hits, scanned = {}, {}
    for name, source in sources.items():
        hits[name] = np.zeros(len(wanted), dtype=bool)
        rows = 0
        for block, own_rows in _blocks(source, length, max_tokens):
            hashes = _hashes(block, length)
            hashes = hashes[possible[hashes >> shift]]
            places = np.minimum(np.searchsorted(wanted, hashes), len(wanted) - 1)
            hits[name][places[wanted[places] == hashes]] = True
            rows += own_rows
        scanned[name] = rows / max(1, len(source))

    def share(target: str, hit: NDArray[np.bool_]) -> float:
        own = passages[target]
        return float(hit[np.searchsorted(wanted, own)].sum() / max(1, len(own)))

    anywhere = np.logical_or.reduce(list(hits.values()))
    return Overlap(
        passage_tokens=length,
        found={t: {name: share(t, hit) for name, hit in hits.items()} for t in targets},
        found_anywhere={target: share(target, anywhere) for target in targets},
        scanned=scanned,
    )


def _blocks(source: Source, length: int, max_tokens: int | None) -> Iterator[tuple[Ids, int]]:
    """Runs of neighbouring rows, spread over the source, each with the number that it adds."""
    if not len(source):
        return
    row_tokens = len(source.row(0).tokens)
    rows = max(1, _BLOCK_TOKENS // row_tokens)
    stride = math.ceil(len(source) * row_tokens / max_tokens) if max_tokens else 1
    for start in range(0, len(source), rows * stride):
        # The extra rows complete the passages that begin in this block.
        end = min(len(source), start + rows + math.ceil(length / row_tokens))
        block = np.concatenate([source.row(index).tokens for index in range(start, end)])
        yield block, min(rows, len(source) - start)


def _hashes(ids: Ids, length: int) -> Hashes:
    """One for each position. Every pass joins two neighbouring runs into one twice as long."""
    hashes = ids.astype(np.uint64) + np.uint64(1)
    for power in range(length.bit_length() - 1):
        first = hashes[: -(1 << power)] * np.uint64(0x9E3779B97F4A7C15)
        first ^= first >> np.uint64(29)
        hashes = (first + hashes[1 << power :]) * np.uint64(0xBF58476D1CE4E5B9)
    return hashes


def _distinct(parts: Iterable[Hashes]) -> Hashes:
    return np.unique(np.concatenate([np.empty(0, np.uint64), *parts]))
