"""Muon: momentum, orthogonalised by Newton-Schulz iterations and scaled to AdamW's update size."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from treadle.parallel.slices import ParameterSlice

_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_ADAMW_UPDATE_RMS = 0.2
_STACK_ELEMENTS = 1 << 24


def orthogonalise(matrices: Tensor) -> Tensor:
    """Move the singular values of each of a stack of matrices close to 1."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    a, b, c = _COEFFICIENTS
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x


class Muon:
    def __init__(
        self,
        parts: Sequence[ParameterSlice],
        momentum: float,
        decayed: set[str],
        dtype: torch.dtype,
        group: dist.ProcessGroup | None,
    ) -> None:
        """`group` is the ranks among which the matrices are split or copied."""
        self._parts, self._momentum, self._decayed = list(parts), momentum, decayed
        self._dtype = dtype
        # Replicas that hold whole matrices each repeat the work, and send nothing.
        self._group = group if any(part.weight.shape != part.size for part in parts) else None
        for part in parts:
            part.state["momentum"] = torch.zeros_like(part.weight)

    def update(self, lr: float, weight_decay: float, divisor: Tensor, is_bad: Tensor) -> None:
        is_good = (~is_bad).float()
        for part in self._parts:  # Each gradient becomes its Nesterov direction, in place.
            grad = part.grad.div_(divisor).nan_to_num_(0, 0, 0)
            part.state["momentum"].lerp_(grad, (1 - self._momentum) * is_good)
            grad.lerp_(part.state["momentum"], self._momentum)
        updates = self._alone() if self._group is None else self._shared(self._group)
        for part, update in updates:
            if weight_decay and part.name in self._decayed:
                part.master.mul_(1 - lr * weight_decay * is_good)
            size = _ADAMW_UPDATE_RMS * math.sqrt(max(part.size))
            part.master.addcmul_(update, is_good, value=-lr * size)

    def _alone(self) -> Iterator[tuple[ParameterSlice, Tensor]]:
        by_size = defaultdict(list)
        for part in self._parts:
            by_size[part.size].append(part)
        for size, parts in by_size.items():
            count = max(1, _STACK_ELEMENTS // math.prod(size))
            for start in range(0, len(parts), count):
                stacked = parts[start : start + count]
                stack = torch.stack([part.grad.to(self._dtype) for part in stacked])
                yield from zip(stacked, orthogonalise(stack), strict=True)

    def _shared(self, group: dist.ProcessGroup) -> Iterator[tuple[ParameterSlice, Tensor]]:
        """Each matrix is put together on one rank, which orthogonalises it for all."""
        owners = [index % group.size() for index in range(len(self._parts))]
        owned = {}
        for part, owner in zip(self._parts, owners, strict=True):
            whole = part.grad.new_zeros(part.size, dtype=self._dtype)
            if part.is_first_copy:
                whole[part.region] = part.grad
            dist.reduce(whole, group=group, group_dst=owner)
            if owner == group.rank():
                owned[part] = whole
        for whole in owned.values():
            whole.copy_(orthogonalise(whole[None])[0])
        for part, owner in zip(self._parts, owners, strict=True):
            mine = part in owned
            whole = owned.pop(part) if mine else part.grad.new_empty(part.size, dtype=self._dtype)
            dist.broadcast(whole, group=group, group_src=owner)
            yield part, whole[part.region]
