"""Rotary positions, masks and the key-value cache."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from treadle.recipe.model import Shape

Mask = Tensor | BlockMask | None
"""Which keys each query sees. None is plain causal attention."""
Rotation = tuple[Tensor, Tensor]
Attend = Callable[[Tensor, Tensor, Tensor, Mask], Tensor]

_FLEX_HEAD_DIMS = (16, 32, 64, 128, 256)


def rope_frequencies(shape: Shape) -> Tensor:
    exponents = torch.arange(0, shape.head_dim, 2, device="cpu").float() / shape.head_dim
    frequencies: Tensor = 1.0 / shape.rope_theta**exponents
    scaling = shape.rope_scaling
    if scaling is None:
        return frequencies
    turns = scaling.original_context / (2 * math.pi / frequencies)
    band = scaling.high_freq_factor - scaling.low_freq_factor
    kept = ((turns - scaling.low_freq_factor) / band).clamp(0, 1)
    stretched: Tensor = (1 - kept) * frequencies / scaling.factor + kept * frequencies
    return stretched


def rotation_at(positions: Tensor, frequencies: Tensor) -> Rotation:
    """Cosines and sines as [sequences or 1, length, 1, head_dim / 2]."""
    angles = positions[:, :, None, None].float() * frequencies
    return angles.cos(), angles.sin()


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Pairs dimension i with i + head_dim / 2, as Hugging Face's models do."""
    cos, sin = rotation
    first, second = x.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def positions_in_documents(documents: Tensor) -> Tensor:
    index = torch.arange(documents.shape[1], device=documents.device)
    is_start = documents != documents.roll(1, dims=1)
    return index - (index * is_start).cummax(dim=1).values


def dense_mask(documents: Tensor, queries: int) -> Tensor:
    """[sequences, 1, queries, keys], where the queries are the last of the keys."""
    index = torch.arange(documents.shape[1], device=documents.device)
    earlier = index <= index[-queries:, None]
    return (earlier & (documents[:, -queries:, None] == documents[:, None, :]))[:, None]


def document_mask(documents: Tensor, head_dim: int) -> Mask:
    """On CUDA a block mask, whose empty blocks are skipped. FlexAttention has no CPU backward."""
    sequences, length = documents.shape
    if not (documents.is_cuda and head_dim in _FLEX_HEAD_DIMS and torch.is_grad_enabled()):
        return dense_mask(documents, length)

    def sees(sequence: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (documents[sequence, query] == documents[sequence, key])

    return create_block_mask(sees, sequences, None, length, length, device=documents.device)


@cache
def _compiled_flex() -> Callable[..., Any]:
    return torch.compile(flex_attention)


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Mask) -> Tensor:
    """Everything is [sequences, heads, length, head_dim]; keys and values may have fewer heads."""
    grouped = queries.shape[1] != keys.shape[1]
    if isinstance(mask, BlockMask):
        flex: Any = flex_attention if torch.compiler.is_compiling() else _compiled_flex()
        output: Tensor = flex(queries, keys, values, block_mask=mask, enable_gqa=grouped)
        return output
    # A single query without a mask is the newest token of a cached sequence, and sees every key.
    causal = mask is None and queries.shape[2] == keys.shape[2]
    return F.scaled_dot_product_attention(
        queries, keys, values, attn_mask=mask, is_causal=causal, enable_gqa=grouped
    )


class Cache:
    """The keys and values of the tokens so far, for up to `capacity` in each sequence."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self._documents: Tensor | None = None
        self._layers: dict[int, Tensor] = {}

    def admit(self, tokens: Tensor, documents: Tensor | None) -> Mask:
        """Make room for `tokens`, and give their mask. Without `documents` they go on the last."""
        sequences, new = tokens.shape
        start, self.length = self.length, self.length + new
        if self.length > self.capacity:
            raise ValueError(f"the cache holds {self.capacity} tokens, not {self.length}")
        if self._documents is None:
            if documents is None and (start == 0 or new == 1):
                return None
            self._documents = tokens.new_zeros(sequences, self.capacity)
        if documents is None:
            documents = self._documents[:, start - 1 : start].clone()
        self._documents[:, start : self.length] = documents
        return dense_mask(self._documents[:, : self.length], new)

    def extend(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store a layer's entries for the admitted tokens, and return all of that layer's."""
        sequences, heads, new, head_dim = keys.shape
        if layer not in self._layers:
            self._layers[layer] = keys.new_empty(2, sequences, heads, self.capacity, head_dim)
        stored = self._layers[layer][:, :, :, : self.length]
        stored[0, :, :, -new:], stored[1, :, :, -new:] = keys, values
        return stored[0], stored[1]

    def select(self, sequences: Tensor) -> None:
        """Keep these sequences, in this order. One that is named twice is duplicated."""
        self._layers = {layer: stored[:, sequences] for layer, stored in self._layers.items()}
        if self._documents is not None:
            self._documents = self._documents[sequences]
