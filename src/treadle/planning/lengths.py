"""The few lengths that a compiled run pads its passes over examples to. Each costs a graph."""

import math
from collections.abc import Sequence

import numpy as np

from treadle.data.batches import lay_out
from treadle.data.rows import Row
from treadle.planning.position import open_stream
from treadle.planning.preflight import ResolvedRun

MOST_LENGTHS = 4
_MULTIPLE = 128  # A block of FlexAttention's mask.
_LEAST_GAIN = 0.02  # Of all tokens, for which one more graph is compiled.
_SAMPLED_STEPS, _SAMPLED_ROWS = 128, 8192


def first_steps(prepared: ResolvedRun, readers: int) -> list[list[Row]]:
    """The rows that the first of the readers gets in each of the run's first steps."""
    (stream, _), stages = open_stream(prepared, 0, None), prepared.timeline.stages
    enough = math.ceil(_SAMPLED_ROWS * readers / stages.at(1).batch_size)
    steps = range(1, min(prepared.steps, _SAMPLED_STEPS, enough) + 1)
    return [stream.rows(stages.rows(step)[::readers]) for step in steps]


def tokens_in(rows: Sequence[Row]) -> int:
    return sum(len(member.tokens) for row in rows for member in row.group)


def padded_lengths(steps: Sequence[Sequence[Row]], seq_len: int, sequences: int) -> list[int]:
    """Those that pad the passes of these steps least."""
    passes = (batch for rows in steps for batch in lay_out(rows, seq_len, sequences))
    totals = np.array([sum(len(row.tokens) for row in batch.rows) for batch in passes])
    lengths, counts = np.unique(totals + -totals % _MULTIPLE, return_counts=True)
    covered = counts.cumsum()
    # For each length as the longest: the fewest tokens in the passes that it covers, and how.
    costs, choices = covered * lengths, [[int(length)] for length in lengths]
    for _ in range(MOST_LENGTHS - 1):
        after = costs + (covered[:, None] - covered) * lengths[:, None]
        after = np.where(np.tri(len(lengths), dtype=bool), after, np.inf)
        if after[-1].min() > (1 - _LEAST_GAIN) * costs[-1]:
            break
        pairs = zip(after.argmin(axis=1), lengths.tolist(), strict=True)
        costs, choices = after.min(axis=1), [sorted({*choices[at], top}) for at, top in pairs]
    return choices[-1]
