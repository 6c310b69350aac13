"""Rotary positions, the choice of an attention kernel, and the key-value cache."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.utils.checkpoint import checkpoint

from treadle.architecture.shape import Shape
from treadle.model.chunks import MASK_QUERIES
from treadle.model.masks import LongMask, Mask, dense_mask

Rotation = tuple[Tensor, Tensor]

FLEX_HEAD_DIMS = (16, 32, 64, 128, 256)
MOST_GRAPHS = 256
"""Past its limit of graphs for one function, PyTorch silently runs that function uncompiled."""
_ALL_BUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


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


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Mask) -> Tensor:
    """Everything is [sequences, heads, length, head_dim]; keys and values may have fewer heads."""
    if isinstance(mask, BlockMask):
        return _flex(queries, keys, values, mask)
    if isinstance(mask, LongMask):
        return _in_chunks(queries, keys, values, mask)
    if not queries.is_cuda:
        return _scaled_dot_product(queries, keys, values, mask)
    if torch.compiler.is_compiling():
        return attend_without_math_kernel(queries, keys, values, mask)
    # cuDNN builds a plan for each new shape, and only compiled passes keep to one.
    with sdpa_kernel(_ALL_BUT_CUDNN):
        return attend_without_math_kernel(queries, keys, values, mask)


def attend_without_math_kernel(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None
) -> Tensor:
    """On CUDA, shared key heads with a mask or in fp32 may take a kernel that holds all scores."""
    sequences, heads, length, head_dim = queries.shape
    group = heads // keys.shape[1]
    if group > 1 and (mask is not None or queries.dtype == torch.float32):
        if length == 1:  # A group's heads pass for positions, which saves copying the cache.
            folded = queries.reshape(sequences, -1, group, head_dim)
            return F.scaled_dot_product_attention(folded, keys, values, mask).reshape(queries.shape)
        keys, values = (x[:, :, None].expand(-1, -1, group, -1, -1) for x in (keys, values))
        keys, values = keys.flatten(1, 2), values.flatten(1, 2)
    return _scaled_dot_product(queries, keys, values, mask)


def _scaled_dot_product(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None
) -> Tensor:
    # A single query without a mask is the newest token of a cached sequence, and sees every key.
    causal = mask is None and queries.shape[2] == keys.shape[2]
    grouped = queries.shape[1] != keys.shape[1]
    return F.scaled_dot_product_attention(
        queries, keys, values, attn_mask=mask, is_causal=causal, enable_gqa=grouped
    )


def _in_chunks(queries: Tensor, keys: Tensor, values: Tensor, mask: LongMask) -> Tensor:
    def of_chunk(chunk: Tensor, keys: Tensor, values: Tensor, end: int) -> Tensor:
        rows = mask.rows(end - chunk.shape[2], end, chunk.dtype)
        return attend(chunk, keys[:, :, :end], values[:, :, :end], rows)

    outputs, end = [], keys.shape[2] - queries.shape[2]
    for chunk in queries.split(MASK_QUERIES, dim=2):
        end += chunk.shape[2]
        if torch.is_grad_enabled():  # The backward pass would keep every chunk's mask.
            outputs.append(checkpoint(of_chunk, chunk, keys, values, end, use_reentrant=False))
        else:
            outputs.append(of_chunk(chunk, keys, values, end))
    return torch.cat(outputs, dim=2)


def _flex(queries: Tensor, keys: Tensor, values: Tensor, mask: BlockMask) -> Tensor:
    # Left to choose, Inductor takes its decoding kernel below 128 tokens, which fails on groups.
    options: dict[str, Any] = {"block_mask": mask, "kernel_options": {"BACKEND": "TRITON"}}
    options["enable_gqa"] = queries.shape[1] != keys.shape[1]
    output: Any
    if torch.compiler.is_compiling():
        output = flex_attention(queries, keys, values, **options)
    else:
        compiled = _compiled_flex()
        with torch._dynamo.config.patch(recompile_limit=MOST_GRAPHS):
            output = compiled(queries, keys, values, **options)
    return output  # type: ignore[no-any-return]


@cache
def _compiled_flex() -> Callable[..., Any]:
    return torch.compile(flex_attention)


class Cache:
    """The keys and values of the tokens so far, for up to `capacity` in each sequence."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self._documents: Tensor | None = None
        self._layers: dict[int, Tensor] = {}

    def admit(self, tokens: Tensor, documents: Tensor | None, dtype: torch.dtype) -> Mask:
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
        return dense_mask(self._documents[:, : self.length], dtype, new)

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
