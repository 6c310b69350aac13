"""Causal attention within documents, through attention.cpp.

On many CPUs, PyTorch's fused attention runs at a small part of the rate of its matrix products.
"""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from treadle.kernels.cpu.calls import call
from treadle.kernels.cpu.native import library
from treadle.model.attention import attend
from treadle.model.masks import Mask, first_keys
from treadle.model.rope import Rotation


class _Tensor(ctypes.Structure):
    _fields_ = [("data", ctypes.c_void_p), ("strides", ctypes.c_int64 * 3)]


class _Problem(ctypes.Structure):
    _fields_ = [
        ("tensors", _Tensor * 8),
        ("first_keys", ctypes.c_void_p),
        ("log_sums", ctypes.c_void_p),
        ("rotation", ctypes.c_void_p * 2),
        ("sizes", ctypes.c_int32 * 6),
    ]


def attention_library(dtype: torch.dtype, head_dim: int) -> ctypes.CDLL:
    return library("attention.cpp", dtype, f"HEAD_DIM={head_dim}")


def first_keys_mask(documents: Tensor, _dtype: torch.dtype, window: int | None = None) -> Mask:
    """Each query's first key. The kernel skips all blocks before that."""
    return first_keys(documents, window)


def blocked_attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Mask) -> Tensor:
    knows_mask = mask is None or (isinstance(mask, Tensor) and mask.dtype == torch.int32)
    if queries.shape[2] != keys.shape[2] or not knows_mask:  # As in generating from a cache.
        return attend(queries, keys, values, mask)
    output: Tensor = _forward(queries, keys, values, mask)[0]
    return output


def _call(
    name: str,
    tensors: Sequence[Tensor],
    firsts: Tensor | None,
    log_sums: Tensor,
    rotation: Sequence[Tensor] = (),
) -> None:
    tensors = [tensor if tensor.stride(3) == 1 else tensor.contiguous() for tensor in tensors]
    firsts = None if firsts is None else firsts.contiguous()
    rotation = [part.contiguous() for part in rotation]
    rotations = len(rotation[0]) if rotation else 1
    sequences, heads, length, head_dim = tensors[0].shape
    problem = _Problem(
        tuple((tensor.data_ptr(), tensor.stride()[:3]) for tensor in tensors),
        None if firsts is None else firsts.data_ptr(),
        log_sums.data_ptr(),
        tuple(part.data_ptr() for part in rotation),
        (sequences, heads, tensors[1].shape[1], length, rotations, torch.get_num_threads()),
    )
    kernel = getattr(attention_library(tensors[0].dtype, head_dim), name)
    call(kernel, ctypes.byref(problem), holding=(tensors, firsts, log_sums, rotation))


def _by_position_like(x: Tensor) -> Tensor:
    """Laid out as the projections before and after attention want it."""
    return x.new_empty(x.transpose(1, 2).shape).transpose(1, 2)


def _forward_outputs(queries: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _by_position_like(queries), queries.new_empty(queries.shape[:3], dtype=torch.float32)


def _backward_outputs(queries: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return _by_position_like(queries), _by_position_like(queries), _by_position_like(queries)


@torch.library.custom_op("treadle::blocked_attention", mutates_args=())
def _forward(
    queries: Tensor, keys: Tensor, values: Tensor, firsts: Tensor | None
) -> tuple[Tensor, Tensor]:
    output, log_sums = _forward_outputs(queries)
    _call("attention_forward", (queries, keys, values, output), firsts, log_sums)
    return output, log_sums


@torch.library.custom_op("treadle::blocked_attention_backward", mutates_args=())
def _backward(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    firsts: Tensor | None,
    output: Tensor,
    log_sums: Tensor,
    of_output: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the keys and values come for each query head apart."""
    gradients = _backward_outputs(queries)
    tensors = (queries, keys, values, output, of_output, *gradients)
    _call("attention_backward", tensors, firsts, log_sums)
    return gradients


def _keep(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs, *output)


def _gradients(ctx: Any, of_output: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    of_queries, *shared = _backward(*saved, of_output)
    if (key_heads := saved[1].shape[1]) != of_queries.shape[1]:
        shared = [_sum_groups(x, key_heads) for x in shared]
    return of_queries, *shared, None


def _sum_groups(x: Tensor, key_heads: int) -> Tensor:
    return torch.unflatten(x.transpose(1, 2), 2, (key_heads, -1)).sum(dim=3).transpose(1, 2)


_forward.register_fake(_forward_outputs)
_backward.register_fake(_backward_outputs)
_forward.register_autograd(_gradients, setup_context=_keep)


@dataclass(frozen=True)
class JoinedAttention:
    """Rotation and attention, outside autograd, for a token's queries, keys and values in a row."""

    sequences: int
    length: int
    heads: int
    head_dim: int
    rotation: Rotation
    firsts: Mask

    def forward(self, joined: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The output, and what `backward` needs."""
        output = joined.new_empty(*joined.shape[:-1], self.heads * self.head_dim)
        log_sums = joined.new_empty(self.sequences, self.heads, self.length, dtype=torch.float32)
        self._call("attention_forward", (*self._apart(joined), self._by_head(output)), log_sums)
        return output, (output, log_sums)

    def backward(
        self, joined: Tensor, grad: Tensor, output: Tensor, log_sums: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The gradient of `joined`, and the output again."""
        of_joined = joined.new_empty(joined.shape)
        of_queries, *shared = self._apart(of_joined)
        is_grouped = shared[0].shape[1] != self.heads
        by_query = [_by_position_like(of_queries) for _ in shared] if is_grouped else shared
        tensors = (*self._apart(joined), *map(self._by_head, (output, grad)), of_queries, *by_query)
        self._call("attention_backward", tensors, log_sums)
        for total, parts in zip(shared, by_query, strict=True) if is_grouped else ():
            call(_sum_groups_into, total, parts)
        return of_joined, output

    def _call(self, name: str, tensors: Sequence[Tensor], log_sums: Tensor) -> None:
        assert self.firsts is None or isinstance(self.firsts, Tensor)
        assert self.rotation is not None
        _call(name, tensors, self.firsts, log_sums, self.rotation)

    def _by_head(self, x: Tensor) -> Tensor:
        return x.view(self.sequences, self.length, -1, self.head_dim).transpose(1, 2)

    def _apart(self, joined: Tensor) -> list[Tensor]:
        key_heads = (joined.shape[-1] // self.head_dim - self.heads) // 2
        return list(self._by_head(joined).split([self.heads, key_heads, key_heads], dim=1))


def _sum_groups_into(total: Tensor, parts: Tensor) -> None:
    total.copy_(_sum_groups(parts, total.shape[1]))
