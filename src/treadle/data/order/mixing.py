"""Which source each row comes from. It is a stored format: see `stream.ORDER_VERSION`."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache

from treadle.data.order.shuffle import derive_key, shuffled

BLOCK_ROWS = 128
_WEIGHT_SCALE = 1 << 40


def whole_weights(weights: Mapping[str, float]) -> dict[str, int]:
    """The positive weights as whole numbers of a fixed sum, in the order of their names."""
    total = math.fsum(weights.values())
    return {
        name: max(round(weights[name] / total * _WEIGHT_SCALE), 1)
        for name in sorted(weights)
        if weights[name] > 0
    }


def cumulative_counts(weights: Sequence[int], rows: int) -> list[int]:
    """How many of the first `rows` rows each source gets.

    The rows are divided between two halves of the sources, and so on down. Unlike rounding by
    largest remainders, that never takes a row away from a source as `rows` grows.
    """
    if len(weights) == 1:
        return [rows]
    middle, total = len(weights) // 2, sum(weights)
    left = (2 * rows * sum(weights[:middle]) + total) // (2 * total)
    return cumulative_counts(weights[:middle], left) + cumulative_counts(
        weights[middle:], rows - left
    )


class Phase:
    """The stream from row `start` on, while its weights stay the same.

    A block holds each source's quota in random order: a fixed pattern could give one rank or
    gossip worker the same source at every step.
    """

    def __init__(
        self, start: int, weights: dict[str, int], drawn_before: Mapping[str, int], seed: int
    ) -> None:
        self.start, self.weights = start, dict(sorted(weights.items()))
        self.drawn_before, self._seed = Counter(drawn_before), seed
        self._block = lru_cache(16)(self._block_draws)

    def draw(self, number: int) -> tuple[str, int]:
        """The source of a row, and how many rows that source has given before it."""
        block, place = divmod(number - self.start, BLOCK_ROWS)
        return self._block(block)[place]

    def drawn(self, row_count: int) -> Counter[str]:
        """How many of the stream's first `row_count` rows each source has given."""
        block, place = divmod(row_count - self.start, BLOCK_ROWS)
        return self._drawn_at(block) + Counter(name for name, _ in self._block(block)[:place])

    def _drawn_at(self, block: int) -> Counter[str]:
        counts = cumulative_counts(list(self.weights.values()), block * BLOCK_ROWS)
        return self.drawn_before + Counter(dict(zip(self.weights, counts, strict=True)))

    def _block_draws(self, block: int) -> list[tuple[str, int]]:
        drawn = self._drawn_at(block)
        quotas = sorted((self._drawn_at(block + 1) - drawn).elements())
        draws = []
        for place in shuffled(BLOCK_ROWS, derive_key(self._seed, self.start, block)).tolist():
            name = quotas[place]
            draws.append((name, drawn[name]))
            drawn[name] += 1
        return draws
