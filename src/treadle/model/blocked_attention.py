"""Causal attention as batched matrix products over blocks of queries.

On many CPUs, PyTorch's fused attention runs at a small part of the rate of its batched product.
Here each block of queries meets only the keys up to its own end, and the backward pass
recomputes the weights, so memory stays linear in the length.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from treadle.model.attention import Mask, attend

_BLOCK = 128


def blocked_attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Mask) -> Tensor:
    if queries.shape[2] != keys.shape[2] or not (mask is None or isinstance(mask, Tensor)):
        return attend(queries, keys, values, mask)
    output: Tensor = _forward(queries, keys.contiguous(), values.contiguous(), mask)
    return output


def _by_key_head(x: Tensor, rows: slice, key_heads: int) -> Tensor:
    """The query heads that share a key head, stacked as one tall matrix."""
    return x[:, :, rows].reshape(len(x) * key_heads, -1, x.shape[3])


def _weights(
    queries: Tensor, keys: Tensor, mask: Tensor | None
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """For each block: its rows, its scaled queries, the keys it meets, and its softmax."""
    sequences, heads, length, head_dim = queries.shape
    future = queries.new_full((_BLOCK, _BLOCK), -torch.inf).triu_(1)
    for start in range(0, length, _BLOCK):
        rows = slice(start, min(start + _BLOCK, length))
        count = rows.stop - start
        block = _by_key_head(queries, rows, keys.shape[1]) * head_dim**-0.5
        met = keys[:, :, : rows.stop].flatten(0, 1).contiguous()
        scores = torch.bmm(block, met.mT)
        by_head = scores.view(sequences, heads, count, rows.stop)
        if mask is None:
            by_head[..., start:] += future[:count, :count]
        else:
            by_head += torch.where(mask[:, :, rows, : rows.stop], 0, future[0, 1])
        yield rows, block, met, torch.softmax(scores, dim=-1, out=scores)


@torch.library.custom_op("treadle::blocked_attention", mutates_args=())
def _forward(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    output = _by_position_like(queries)
    for rows, _, _, weights in _weights(queries, keys, mask):
        attended = torch.bmm(weights, values[:, :, : rows.stop].flatten(0, 1).contiguous())
        output[:, :, rows] = attended.view_as(output[:, :, rows])
    return output


@torch.library.custom_op("treadle::blocked_attention_backward", mutates_args=())
def _backward(
    grad: Tensor, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    of_queries = _by_position_like(queries)
    of_keys = keys.new_zeros(keys.shape, dtype=torch.float32).flatten(0, 1)
    of_values = torch.zeros_like(of_keys)
    for rows, block, met, weights in _weights(queries, keys, mask):
        of_output = _by_key_head(grad, rows, keys.shape[1]).contiguous()
        of_values[:, : rows.stop] += torch.bmm(weights.mT, of_output)
        of_weights = torch.bmm(of_output, values[:, :, : rows.stop].flatten(0, 1).contiguous().mT)
        of_scores = torch._softmax_backward_data(of_weights, weights, -1, weights.dtype)
        of_keys[:, : rows.stop] += torch.bmm(of_scores.mT, block)
        of_block = torch.bmm(of_scores, met).mul_(queries.shape[3] ** -0.5)
        of_queries[:, :, rows] = of_block.view_as(of_queries[:, :, rows])
    return of_queries, of_keys.view_as(keys).to(keys.dtype), of_values.view_as(keys).to(keys.dtype)


def _by_position_like(queries: Tensor) -> Tensor:
    """Laid out as the projections before and after attention want it."""
    return queries.new_empty(queries.transpose(1, 2).shape).transpose(1, 2)


@_forward.register_fake
def _(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    return _by_position_like(queries)


@_backward.register_fake
def _(
    grad: Tensor, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    return _by_position_like(queries), keys.new_empty(keys.shape), keys.new_empty(keys.shape)


def _keep_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


_forward.register_autograd(
    lambda ctx, grad: (*_backward(grad, *ctx.saved_tensors), None), setup_context=_keep_inputs
)
