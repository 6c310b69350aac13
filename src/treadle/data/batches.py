"""Laying rows out as the arrays of forward passes."""

import heapq
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from treadle.data.rows import IGNORED, Batch, Row

_LENGTH_MULTIPLE = 16


def lay_out(rows: Sequence[Row], seq_len: int, sequences_per_batch: int) -> list[Batch]:
    """Short rows share a sequence without seeing each other. Full rows keep their order."""
    if any(row.partners for row in rows):
        return _lay_out_groups(rows, seq_len, sequences_per_batch)
    if all(len(row.tokens) == seq_len and row.starts is None for row in rows):
        starts = range(0, len(rows), sequences_per_batch)
        return [_plain_batch(rows[start : start + sequences_per_batch]) for start in starts]
    sequences = _pack(rows, seq_len)
    return [
        _batch(sequences[start : start + sequences_per_batch], seq_len)
        for start in range(0, len(sequences), sequences_per_batch)
    ]


def end_to_end(batch: Batch) -> Batch:
    """The same rows in the same order, as one sequence without padding."""
    if not batch.rows:
        return batch
    joined = _batch([list(batch.rows)], sum(len(row.tokens) for row in batch.rows))
    documents = np.zeros_like(joined.tokens) if joined.documents is None else joined.documents
    return replace(joined, documents=documents, groups=batch.groups)


def _lay_out_groups(rows: Sequence[Row], seq_len: int, sequences_per_batch: int) -> list[Batch]:
    """A group stays in one batch, which grows if the group alone is too much for it."""
    parts: list[list[list[Row]]] = []
    for row in rows:
        group = [replace(member) for member in row.group]  # Copies, since a row may come twice.
        joined = [member for each in (*parts[-1], group) for member in each] if parts else []
        if joined and len(_pack(joined, seq_len)) <= sequences_per_batch:
            parts[-1].append(group)
        else:
            parts.append([group])
    batches = []
    for groups in parts:
        batch = _batch(_pack([row for group in groups for row in group], seq_len), seq_len)
        places = {id(row): place for place, row in enumerate(batch.rows)}
        batches.append(replace(batch, groups=[[places[id(row)] for row in g] for g in groups]))
    return batches


def _pack(rows: Sequence[Row], seq_len: int) -> list[list[Row]]:
    by_length = sorted(rows, key=lambda row: -len(row.tokens))
    sequences = _first_fit(by_length, seq_len)
    if len(sequences) < len(rows):
        return min(sequences, _spread(by_length, len(sequences)), key=_longest)
    return sequences


def _plain_batch(rows: Sequence[Row]) -> Batch:
    """What `_batch` gives for full rows without a mask, at a pace that keeps a GPU fed."""
    tokens = np.concatenate([row.tokens for row in rows], dtype=np.int64)
    targets = np.concatenate([row.targets for row in rows], dtype=np.int64)
    return Batch(tokens.reshape(len(rows), -1), targets.reshape(len(rows), -1), None, rows)


def _first_fit(rows: Sequence[Row], seq_len: int) -> list[list[Row]]:
    """Each row goes into the first sequence with room."""
    sequences: list[list[Row]] = []
    room: dict[int, int] = {}
    for row in rows:
        length = len(row.tokens)
        at = next((at for at, free in room.items() if free >= length), len(sequences))
        if at == len(sequences):
            sequences.append([])
            room[at] = seq_len
        sequences[at].append(row)
        room[at] -= length
        if not room[at]:
            del room[at]
    return sequences


def _spread(rows: Sequence[Row], count: int) -> list[list[Row]]:
    """Each row goes into the emptiest of `count` sequences, which leaves less to pad."""
    sequences: list[list[Row]] = [[] for _ in range(count)]
    filled = [(0, at) for at in range(count)]
    for row in rows:
        length, at = filled[0]
        sequences[at].append(row)
        heapq.heapreplace(filled, (length + len(row.tokens), at))
    return sequences


def _longest(sequences: list[list[Row]]) -> int:
    return max(sum(len(row.tokens) for row in rows) for rows in sequences)


def _batch(sequences: list[list[Row]], seq_len: int) -> Batch:
    longest = _longest(sequences)
    shape = len(sequences), min(-(-longest // _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE, seq_len)
    tokens, targets = np.zeros(shape, np.int64), np.full(shape, IGNORED, np.int64)
    opens = np.zeros(shape, bool)
    for line, rows in enumerate(sequences):
        start = 0
        for row in rows:
            end = start + len(row.tokens)
            tokens[line, start:end], targets[line, start:end] = row.tokens, row.targets
            opens[line, start] = start > 0
            if row.starts is not None:
                opens[line, start + row.starts] = True
            start = end
    # Rows with an empty `starts` count too, so that a masked run's batches all compile alike.
    masked = any(len(rows) > 1 or rows[0].starts is not None for rows in sequences)
    documents = opens.cumsum(axis=1, dtype=np.int64) if masked else None
    return Batch(tokens, targets, documents, [row for rows in sequences for row in rows])
