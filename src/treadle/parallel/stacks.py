"""Working on many tensors of one size at once, since a GPU's host pays for each operation."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from treadle.parallel.slices import ParameterSlice


def alike(
    parts: Iterable[ParameterSlice],
    kind_of: Callable[[ParameterSlice], Hashable],
    most: Callable[[ParameterSlice], int],
) -> Iterator[list[ParameterSlice]]:
    """Lists of parts of one kind. `most` limits their length, and so the memory for temporaries."""
    by_kind = defaultdict(list)
    for part in parts:
        by_kind[kind_of(part)].append(part)
    for own in by_kind.values():
        count = max(1, most(own[0]))
        yield from (own[start : start + count] for start in range(0, len(own), count))


def stacked_state(parts: Sequence[ParameterSlice], role: str) -> Tensor:
    """Zeros, of which each part gets one layer as its state."""
    stack = parts[0].weight.new_zeros(len(parts), *parts[0].weight.shape)
    for part, layer in zip(parts, stack, strict=True):
        part.state[role] = layer
    return stack


def stack_or_view(tensors: list[Tensor]) -> Tensor:
    """A lone tensor, which may be huge, is not copied."""
    return torch.stack(tensors) if len(tensors) > 1 else tensors[0].contiguous()[None]
