"""The choice of an attention kernel, and the key-value cache."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.utils.checkpoint import checkpoint

from treadle.model.chunks import MASK_QUERIES, SCORED_QUERIES
from treadle.model.masks import LongMask, Mask

FLEX_HEAD_DIMS = (16, 32, 64, 128, 256)
MOST_GRAPHS = 256
"""Past its limit of graphs for one function, PyTorch silently runs that function uncompiled."""
_ALL_BUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Softmax(NamedTuple):
    """What happens to the scores besides their scaling by 1/sqrt(head_dim) and their mask."""

    cap: float | None = None
    sinks: Tensor | None = None
    """[sequences or 1, heads]: a further score for each query, which has no value."""

    @property
    def is_plain(self) -> bool:
        return self.cap is None and self.sinks is None


PLAIN = Softmax()


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Mask, softmax: Softmax = PLAIN
) -> Tensor:
    """Everything is [sequences, heads, length, head_dim]; keys and values may have fewer heads."""
    if isinstance(mask, BlockMask):
        return _flex(queries, keys, values, mask, softmax)
    if isinstance(mask, LongMask):
        return _in_chunks(queries, keys, values, mask, softmax)
    if not softmax.is_plain:
        return _with_own_softmax(queries, keys, values, mask, softmax)
    if queries.shape[2] == 1:  # A group's heads pass for positions, so its keys are read once.
        folded = queries.reshape(len(queries), keys.shape[1], -1, queries.shape[3])
        with sdpa_kernel(_ALL_BUT_CUDNN) if queries.is_cuda else nullcontext():
            return F.scaled_dot_product_attention(folded, keys, values, mask).reshape(queries.shape)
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
    group = queries.shape[1] // keys.shape[1]
    if group > 1 and (mask is not None or queries.dtype == torch.float32):
        keys, values = (x[:, :, None].expand(-1, -1, group, -1, -1) for x in (keys, values))
        keys, values = keys.flatten(1, 2), values.flatten(1, 2)
    return _scaled_dot_product(queries, keys, values, mask)


def _scaled_dot_product(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None
) -> Tensor:
    grouped = queries.shape[1] != keys.shape[1]
    return F.scaled_dot_product_attention(
        queries, keys, values, attn_mask=mask, is_causal=mask is None, enable_gqa=grouped
    )


def _in_chunks(
    queries: Tensor, keys: Tensor, values: Tensor, mask: LongMask, softmax: Softmax
) -> Tensor:
    def of_chunk(chunk: Tensor, keys: Tensor, values: Tensor, end: int) -> Tensor:
        start = end - chunk.shape[2]
        seen = slice(mask.first_key(start), end)
        rows = mask.rows(start, end, chunk.dtype, seen.start)
        return attend(chunk, keys[:, :, seen], values[:, :, seen], rows, softmax)

    return _by_chunk(of_chunk, MASK_QUERIES, queries, keys, values)


def _with_own_softmax(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, softmax: Softmax
) -> Tensor:
    """PyTorch's fused attention has neither caps nor sinks."""
    earlier = keys.shape[2] - queries.shape[2]

    def of_chunk(chunk: Tensor, keys: Tensor, values: Tensor, end: int) -> Tensor:
        sequences, heads, length, head_dim = chunk.shape
        by_key_head = (sequences, keys.shape[1], -1)
        scores = chunk.reshape(*by_key_head, head_dim) @ keys[:, :, :end].mT
        scores = scores.view(sequences, heads, length, end).float() / math.sqrt(head_dim)
        if softmax.cap is not None:
            scores = softmax.cap * torch.tanh(scores / softmax.cap)
        if mask is None:
            scores = scores + scores.new_full((length, end), -math.inf).triu(end - length + 1)
        else:
            scores = scores + mask[:, :, end - length - earlier : end - earlier, :end]
        if softmax.sinks is not None:
            sinks = softmax.sinks[:, :, None, None].expand(sequences, heads, length, 1)
            scores = torch.cat([scores, sinks], dim=-1)
        shares = scores.softmax(dim=-1)[..., :end].to(values.dtype)
        return (shares.reshape(*by_key_head, end) @ values[:, :, :end]).view(chunk.shape)

    return _by_chunk(of_chunk, SCORED_QUERIES, queries, keys, values)


def _by_chunk(
    of_chunk: Callable[..., Tensor], size: int, queries: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    """`of_chunk` also gets the end of its queries among the keys."""
    outputs, end = [], keys.shape[2] - queries.shape[2]
    for chunk in queries.split(size, dim=2):
        end += chunk.shape[2]
        if torch.is_grad_enabled():  # The backward pass would keep every chunk's mask or scores.
            outputs.append(checkpoint(of_chunk, chunk, keys, values, end, use_reentrant=False))
        else:
            outputs.append(of_chunk(chunk, keys, values, end))
    return torch.cat(outputs, dim=2)


def _flex(
    queries: Tensor, keys: Tensor, values: Tensor, mask: BlockMask, softmax: Softmax
) -> Tensor:
    # Left to choose, Inductor takes its decoding kernel below 128 tokens, which fails on groups.
    options: dict[str, Any] = {"block_mask": mask, "kernel_options": {"BACKEND": "TRITON"}}
    options["enable_gqa"] = queries.shape[1] != keys.shape[1]
    if (cap := softmax.cap) is not None:
        options["score_mod"] = lambda score, _b, _h, _q, _k: cap * torch.tanh(score / cap)
    if softmax.sinks is not None:
        options["return_aux"] = AuxRequest(lse=True)
    output: Any
    if torch.compiler.is_compiling():
        output = flex_attention(queries, keys, values, **options)
    else:
        compiled = _compiled_flex()
        with torch._dynamo.config.patch(recompile_limit=MOST_GRAPHS):
            output = compiled(queries, keys, values, **options)
    if softmax.sinks is not None:  # The keys keep only their share of the softmax.
        output, sums = output
        share = torch.sigmoid(sums.lse - softmax.sinks[:, :, None])
        output = (output * share[..., None]).to(queries.dtype)
    return output  # type: ignore[no-any-return]


@cache
def _compiled_flex() -> Callable[..., Any]:
    return torch.compile(flex_attention)


class Cache:
    """Keys and values in slots. Each holds one sequence from its start, of up to `longest` tokens.

    It grows as it is filled. What lies beyond a sequence's end is finite, and masked.
    """

    def __init__(self, slots: int, longest: int) -> None:
        self.slots, self._longest = slots, longest
        self._layers: dict[int, Tensor] = {}

    def admit(
        self, tokens: Tensor, first: int, starts: Sequence[int], reaches: Sequence[int]
    ) -> Tensor:
        """The positions of `tokens`, whose rows go into the slots from `first` on, at `starts`.

        `reaches` are the lengths that their sequences may come to.
        """
        rows, new = tokens.shape
        offsets, self.reaches = tokens.new_tensor([starts, reaches])
        positions: Tensor = offsets[:, None] + torch.arange(new, device=tokens.device)
        self._positions = positions
        self._rows = torch.arange(first, first + rows, device=tokens.device)[:, None]
        self._slots, self._length = slice(first, first + rows), _whole_blocks(max(starts) + new)
        return positions

    def mask(self, dtype: torch.dtype, window: int | None) -> Tensor:
        """Of the tokens that were admitted last."""
        queries = self._positions[:, None, :, None]
        keys = torch.arange(self._length, device=queries.device)
        hidden = keys > queries
        if window:
            hidden |= keys <= queries - window
        return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -math.inf)

    def extend(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store a layer's entries for the admitted tokens, and return all of their slots'."""
        stored = self._layers.get(layer)
        if stored is None or stored.shape[3] < self._length:
            capacity = _whole_blocks(max(self._length, min(self._longest, 2 * self._length)))
            grown = keys.new_zeros(2, self.slots, keys.shape[1], capacity, keys.shape[3])
            if stored is not None:
                grown[:, :, :, : stored.shape[3]] = stored
            stored = self._layers[layer] = grown
        stored[0, self._rows, :, self._positions] = keys.transpose(1, 2)
        stored[1, self._rows, :, self._positions] = values.transpose(1, 2)
        seen = stored[:, self._slots, :, : self._length]
        return seen[0], seen[1]

    def copy(self, sources: Sequence[int], targets: Sequence[int], length: int) -> None:
        """The first `length` entries of some slots, to others."""
        if sources:
            read, write = self._positions.new_tensor([sources, targets])
            for stored in self._layers.values():
                stored[:, write, :, :length] = stored[:, read, :, :length]


def _whole_blocks(keys: int) -> int:
    """CUDA's kernel copies a mask whose rows are not aligned."""
    return keys + -keys % 16
