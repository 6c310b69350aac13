"""Which keys each query sees, in forms whose memory is linear in the length."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from treadle.model.chunks import WHOLE_MASK_QUERIES

_BLOCK = 128


@dataclass(frozen=True)
class LongMask:
    """A dense mask that is too large to hold, and is made for a few queries at a time."""

    documents: Tensor
    """[sequences, keys]."""
    shared: int | None = None
    """A document that all the others see."""
    window: int | None = None
    positions: Tensor | None = None
    """What the window measures, where that is not a token's place in its row."""

    def first_key(self, query: int) -> int:
        """This query and later ones see no key before it."""
        return max(0, query - self.window + 1) if self.window and self.positions is None else 0

    def rows(self, start: int, end: int, dtype: torch.dtype, first_key: int = 0) -> Tensor:
        """What is added to the scores of the queries at start..end, over the keys up to `end`."""
        keys = self.documents[:, None, None, first_key:end]
        hidden = self.documents[:, None, start:end, None] != keys
        if self.shared is not None:
            hidden &= keys != self.shared
        index = torch.arange(end, device=keys.device)
        hidden |= index[first_key:] > index[start:, None]
        if self.window:
            at = index[None] if self.positions is None else self.positions
            hidden |= at[:, None, None, first_key:end] <= at[:, None, start:end, None] - self.window
        return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -math.inf)

    def held(self, dtype: torch.dtype, queries: int | None = None) -> "Mask":
        """For the last `queries` of the tokens, by default all: as a tensor, if that is small."""
        length = self.documents.shape[1]
        queries = queries or length
        return self if queries > WHOLE_MASK_QUERIES else self.rows(length - queries, length, dtype)


Mask = Tensor | LongMask | BlockMask | None
"""None is plain causal attention."""


def positions_in_documents(documents: Tensor) -> Tensor:
    index = torch.arange(documents.shape[1], device=documents.device)
    is_start = documents != documents.roll(1, dims=1)
    return index - (index * is_start).cummax(dim=1).values


def first_keys(documents: Tensor, window: int | None = None) -> Tensor:
    """The earliest key that each token sees."""
    index = torch.arange(documents.shape[1], device=documents.device)
    earlier = positions_in_documents(documents)
    return (index - (earlier.clamp(max=window - 1) if window else earlier)).int()


def dense_mask(
    documents: Tensor, dtype: torch.dtype, queries: int | None = None, window: int | None = None
) -> Mask:
    return LongMask(documents, window=window).held(dtype, queries)


def block_mask(documents: Tensor, _dtype: torch.dtype, window: int | None = None) -> Mask:
    """For FlexAttention, which skips the empty blocks.

    `create_block_mask` would visit every pair of tokens. Documents are contiguous, so the first
    and the last query of a block tell which blocks of keys it sees in part, and which in full.
    """
    firsts, length = first_keys(documents, window), documents.shape[1]
    by_block = F.pad(firsts, (0, -length % _BLOCK), value=length).unflatten(1, (-1, _BLOCK))
    earliest, latest = by_block[:, None, :, :1], by_block[:, None, :, -1:]
    starts = torch.arange(0, length, _BLOCK, device=documents.device)
    touched = (starts <= starts[:, None]) & (starts + _BLOCK > earliest)
    full = (starts < starts[:, None]) & (starts >= latest)

    def sees(sequence: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= firsts[sequence, query])

    return BlockMask.from_kv_blocks(
        *_listed(touched & ~full), *_listed(full), _BLOCK, sees, seq_lengths=(length, length)
    )


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """How many blocks each row has, and their numbers."""
    order = blocks.int().argsort(dim=-1, descending=True, stable=True)
    return blocks.sum(dim=-1, dtype=torch.int32), order.int()
