"""Context parallelism, as DeepSpeed-Ulysses has it.

The ranks of a group read the same rows, and each runs the blocks on its piece of every row. For
attention they trade pieces of the sequence for heads, so any mask and any kernel serves as it is.

All of them end with the same final states and the same loss, so an objective need not know of
the split. The mean of their gradients, which FSDP2 takes, is that loss's gradient.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.model.attention import Softmax
from treadle.model.decoder import Decoder
from treadle.model.loss import FusedLoss, Targets
from treadle.model.masks import Mask
from treadle.model.rope import Rotation
from treadle.parallel.collectives import all_to_all, gather_sequence


def split_context(model: Decoder, group: dist.ProcessGroup) -> None:
    def piece(x: Tensor) -> Tensor:
        return x.chunk(group.size(), dim=1)[group.rank()].contiguous()

    def take_piece(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        tokens, layouts, cache, auxiliary = inputs
        if cache is not None or tokens.shape[1] % group.size():
            raise ValueError("parallel.context needs rows that it divides, and no cache")
        pieces: dict[int, Rotation] = {}  # Layers share their rotations.
        for rotation, _mask in layouts:
            if id(rotation) not in pieces:
                pieces[id(rotation)] = rotation and (piece(rotation[0]), piece(rotation[1]))
        return piece(tokens), [(pieces[id(r)], mask) for r, mask in layouts], None, auxiliary

    def join_pieces(_: nn.Module, inputs: tuple[Any, ...], states: Tensor) -> Tensor:
        for of_block in inputs[-1] or ():
            of_block.update({name: gather_sequence(x, group) for name, x in of_block.items()})
        return gather_sequence(states.to(model.dtype), group)

    model.model.register_forward_pre_hook(take_piece)
    model.model.register_forward_hook(join_pieces)
    for block in model.blocks:
        block.self_attn.attend = partial(_attend, block.self_attn.attend, group)  # type: ignore[method-assign]
    model.loss = _SharedLoss(model.loss, group)


def _attend(
    attend: Callable[..., Tensor],
    group: dist.ProcessGroup,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Mask,
    softmax: Softmax,
) -> Tensor:
    ranks = group.size()

    def by_heads(x: Tensor) -> Tensor:
        """From all heads of a piece to some heads of the whole sequence."""
        x = x.transpose(1, 2)
        if (copies := ranks // math.gcd(ranks, x.shape[2])) > 1:  # Ranks share a key head.
            x = x[:, :, :, None].expand(-1, -1, -1, copies, -1).flatten(2, 3)
        pieces = all_to_all(x.unflatten(2, (ranks, -1)).movedim(2, 0), group)
        return pieces.movedim(0, 1).flatten(1, 2).transpose(1, 2)

    if softmax.sinks is not None:
        softmax = softmax._replace(sinks=softmax.sinks.chunk(ranks, dim=1)[group.rank()])
    attended = attend(by_heads(queries), by_heads(keys), by_heads(values), mask, softmax)
    heads = all_to_all(attended.transpose(1, 2).unflatten(1, (ranks, -1)).movedim(1, 0), group)
    return heads.movedim(0, 2).flatten(2, 3).transpose(1, 2)


class _SharedLoss(FusedLoss):
    """Each rank takes an equal share of the targets through the head."""

    def __init__(self, whole: FusedLoss, group: dist.ProcessGroup) -> None:
        vars(self).update(vars(whole))
        self._group = group

    def __call__(self, hidden: Tensor, head: Tensor, targets: Targets) -> Tensor:
        own = super().__call__(hidden, head, self._share(targets))
        return gather_sequence(own[:, None], self._group).sum(dim=1)

    def log_probs(self, hidden: Tensor, head: Tensor, targets: Targets) -> Tensor:
        own = super().log_probs(hidden, head, self._share(targets))
        padded = F.pad(own, (0, self._largest_share(targets) + 1 - len(own)))  # None is empty.
        by_rank = gather_sequence(padded[None, None], self._group)[0]
        return by_rank[:, :-1].flatten()[: len(targets.ids)]

    def _largest_share(self, targets: Targets) -> int:
        return math.ceil(len(targets.ids) / self._group.size())

    def _share(self, targets: Targets) -> Targets:
        size, rank = self._largest_share(targets), self._group.rank()
        own = slice(rank * size, (rank + 1) * size)
        return replace(
            targets,
            positions=targets.positions[own],
            ids=targets.ids[own],
            counts=(len(targets.ids[own]),),
            # Every rank's copy of the sum sends this share a gradient.
            scales=(targets.scales[0] * self._group.size(),),
            weights=None if targets.weights is None else targets.weights[own],
        )
