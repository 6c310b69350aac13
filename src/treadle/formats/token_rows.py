"""Rows of the embedding and the head for tokens that a model has not been trained on."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from treadle.architecture.shape import Shape
from treadle.model.weights import Region, Weights

_ROWS_AT_ONCE = 8192
_UNTRAINED_DISTANCE = 0.1
"""As a part of the rows' spread. In SmolLM2-135M the chat tokens lie 0.03 from another row, and
after its instruction tuning 0.2; ordinary tokens lie about 1 from the nearest."""


@dataclass(frozen=True)
class GrownWeights:
    """A model's weights with a table of `rows` rows, of which `new` are for new tokens.

    Those are drawn like the trained rows. At their mean, no hidden state could pick one out, which
    is what rows that only pad the table want.
    """

    weights: Weights
    shape: Shape
    """Of `weights`."""
    rows: int
    new: range
    seed: int
    _moments: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def read(self, name: str, region: Region = ()) -> Tensor:
        if self.shape.table()[name].kind not in ("embedding", "head"):
            return self.weights.read(name, region)
        start, stop = (region[0].start, region[0].stop) if region else (0, self.rows)
        if name not in self._moments:
            self._moments[name] = _moments(self.weights, name, self.new.start)
        mean, deviation = self._moments[name]
        table = mean.repeat(stop - start, 1)
        if start < (stored := min(stop, self.shape.vocab_size)):
            table[: stored - start] = self.weights.read(name, (slice(start, stored),))
        for id_ in range(max(start, self.new.start), min(stop, self.new.stop)):
            digest = hashlib.sha256(f"{self.seed} {name} {id_}".encode()).digest()
            generator = torch.Generator().manual_seed(int.from_bytes(digest[:8], "little"))
            table[id_ - start] = torch.normal(mean, deviation, generator=generator)
        return table[:, *region[1:]]


def untrained_rows(weights: Weights, shape: Shape, ids: Sequence[int]) -> list[int]:
    """Those of `ids` whose row, in the embedding or the head, is all but zero, the mean or another.

    Tokens that training never met get the same gradients, and so end up alike.
    """
    if not ids:
        return []
    chosen, is_untrained = torch.tensor(ids), torch.zeros(len(ids), dtype=torch.bool)
    for name in (spec.name for spec in shape.vocabulary_tables()):
        mean, deviation = _moments(weights, name, shape.vocab_size)
        rows = torch.cat([weights.read(name, (slice(id_, id_ + 1),)) for id_ in ids]).float()
        nearest = torch.minimum(rows.norm(dim=1), (rows - mean).norm(dim=1))
        for start, band in _bands(weights, name, shape.vocab_size):
            distances = torch.cdist(rows - mean, band - mean)
            distances[chosen[:, None] == torch.arange(start, start + len(band))] = torch.inf
            nearest = nearest.minimum(distances.amin(dim=1))
        is_untrained |= nearest <= _UNTRAINED_DISTANCE * deviation.norm()
    return chosen[is_untrained].tolist()


def _bands(weights: Weights, name: str, rows: int) -> Iterator[tuple[int, Tensor]]:
    for start in range(0, rows, _ROWS_AT_ONCE):
        yield start, weights.read(name, (slice(start, min(rows, start + _ROWS_AT_ONCE)),)).float()


def _moments(weights: Weights, name: str, rows: int) -> tuple[Tensor, Tensor]:
    """Each column's mean and standard deviation over the first `rows`."""
    bands = (band.double() for _, band in _bands(weights, name, rows))
    sums = torch.stack([torch.stack([band.sum(0), band.square().sum(0)]) for band in bands])
    mean, mean_square = sums.sum(0) / rows
    return mean.float(), (mean_square - mean.square()).clamp(min=0).sqrt().float()
