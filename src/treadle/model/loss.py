"""The head and the cross-entropy, fused so that only one chunk of logits exists at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.model.chunks import chunk_rows

Matmul = Callable[[Tensor, Tensor], Tensor]

_CACHED_VALUES = 1 << 19


@dataclass(frozen=True)
class Targets:
    """The positions of a batch that count, worker by worker."""

    positions: Tensor
    """Indices into the flattened batch."""
    ids: Tensor
    counts: tuple[int, ...]
    """How many of them each worker has."""
    scales: tuple[float, ...]
    """Each worker's gradient is that of its summed loss times this."""

    @classmethod
    def of(cls, targets: NDArray[np.int64], scales: tuple[float, ...] = (1.0,)) -> "Targets":
        """Leave out the negative ids of a [sequences, length] array."""
        counted = targets.reshape(len(scales), -1) >= 0
        counts = tuple(int(np.count_nonzero(of_worker)) for of_worker in counted)
        ids, positions = targets.reshape(-1), np.flatnonzero(counted)
        if len(positions) < len(ids):
            ids = ids[positions]
        return cls(torch.from_numpy(positions), torch.from_numpy(ids), counts, scales)


def _exponentiate(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Overwrite each row with exp(row - its maximum). Return those, the maxima and the sums."""
    powers = logits.float()
    tops = powers.amax(dim=1, keepdim=True)
    powers.sub_(tops).mul_(math.log2(math.e)).exp2_()  # On some CPUs four times as fast as exp.
    return logits.copy_(powers), tops[:, 0], powers.sum(dim=1)


def _exponentiate_for_triton(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Writing in place would cost a third loop, and a float constant a kernel in C++."""
    tops = logits.amax(dim=1, keepdim=True).float()
    powers = (logits - tops).exp_()
    return powers.to(logits.dtype), tops[:, 0], powers.sum(dim=1)


def _rows_in_cache(matrix: Tensor) -> int:
    """Where no compiler fuses the passes, a CPU takes only as many rows as stay in its cache."""
    return max(1, _CACHED_VALUES // matrix.shape[1]) if matrix.is_cpu else len(matrix)


def _exponentiate_in_cache(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    _, tops, sums = zip(*map(_exponentiate, logits.split(_rows_in_cache(logits))), strict=True)
    return logits, torch.cat(tops), torch.cat(sums)


def _add(total: Tensor, part: Tensor) -> None:
    total.add_(part)


def _add_in_cache(total: Tensor, part: Tensor) -> None:
    """An eager CPU would first make a whole fp32 copy of `part`."""
    rows = _rows_in_cache(total)
    for pair in zip(total.split(rows), part.split(rows), strict=True):
        _add(*pair)


class WholeVocabulary:
    """Tensor parallelism replaces this with one that knows the other ranks' parts."""

    first_id = 0

    def combine(self, log_sum: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        return log_sum, chosen


class FusedLoss:
    """Gives each worker's summed cross-entropy.

    With gradients on, the backward pass of each chunk runs at once, while its logits exist.
    `backward()` then hands on the gradients of the scaled loss and z-loss, times its own.
    """

    def __init__(self) -> None:
        self.z_loss = 0.0
        self.matmul: Matmul = torch.mm
        self.head_gradient_matmul: Matmul = torch.mm
        self.adds_to_grad = False
        """Whether the forward pass adds to a `grad` that the head already has, to save a copy."""
        self.vocabulary = WholeVocabulary()
        self.exponentiate = _exponentiate_in_cache
        self.add = _add_in_cache
        self.add_product: Callable[[Tensor, Tensor, Tensor], None] = self._add_product

    def compile(self, device_type: str) -> None:
        exponentiate = _exponentiate_for_triton if device_type == "cuda" else _exponentiate
        self.exponentiate = torch.compile(exponentiate, dynamic=True)
        self.add = torch.compile(_add, dynamic=False)

    def __call__(self, hidden: Tensor, head: Tensor, targets: Targets) -> Tensor:
        states = hidden.flatten(0, -2)
        if len(targets.positions) < len(states):
            states = states.index_select(0, targets.positions)
        learns = torch.is_grad_enabled()
        sums: Tensor = _Fused.apply(states, head, targets, self, learns)  # type: ignore[no-untyped-call]
        return sums

    def of_worker(
        self, states: Tensor, head: Tensor, ids: Tensor, gradients: "_Gradients | None"
    ) -> Tensor:
        total = states.new_zeros((), dtype=torch.float32)
        head = head.to(states.dtype)
        ids = ids - self.vocabulary.first_id
        most_rows = chunk_rows(states.device.type, len(head), len(states))
        for start in range(0, len(states), most_rows):
            rows = slice(start, start + most_rows)
            of_rows = gradients and replace(gradients, states=gradients.states[rows])
            total += self._of_chunk(states[rows], head, ids[rows], of_rows)
        return total

    def _of_chunk(
        self, states: Tensor, head: Tensor, ids: Tensor, gradients: "_Gradients | None"
    ) -> Tensor:
        logits = self.matmul(states, head.T)
        is_here = (ids >= 0) & (ids < len(head))
        # Indexed, because on a CPU `scatter_` takes all of a bf16 tensor to fp32 and back.
        cells = torch.arange(len(ids), device=ids.device), ids * is_here
        at_target = logits[cells].float()
        logits, tops, sums = self.exponentiate(logits)
        log_sum, chosen = self.vocabulary.combine(tops + sums.log(), at_target * is_here)
        if gradients is not None:
            # The logits' gradient is factor * exponential - one-hot. Each row's factor is applied
            # to the narrow side of the products, which saves a pass over the logits.
            factor = ((tops - log_sum).exp() * (1 + 2 * self.z_loss * log_sum)).clamp(min=1e-20)
            at_target = (at_target - tops).exp() - is_here / factor
            logits[cells] = at_target.to(logits.dtype)
            factor = factor[:, None] * gradients.scale
            torch.mul(self.matmul(logits, head), factor, out=gradients.states)
            if gradients.head is not None:
                self.add_product(gradients.head, logits.T, (states * factor).to(states.dtype))
        return (log_sum - chosen).sum()

    def _add_product(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        if self.head_gradient_matmul is torch.mm and left.dtype == total.dtype:
            total.addmm_(left, right)
        else:
            self.add(total, self.head_gradient_matmul(left, right))


@dataclass(frozen=True)
class _Gradients:
    states: Tensor
    head: Tensor | None
    scale: float


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, states: Tensor, head: Tensor, targets: Targets, loss: FusedLoss, learns: bool
    ) -> Tensor:
        by_worker = (len(targets.counts), *head.shape[-2:])
        heads = head.view(by_worker)
        of_states = torch.empty_like(states, dtype=torch.float32) if learns else None
        head_learns = learns and ctx.needs_input_grad[1]
        earlier = head.grad if head_learns and loss.adds_to_grad else None
        in_place = earlier is not None and earlier.dtype == torch.float32
        of_heads = earlier if in_place else None
        if head_learns and not in_place:
            of_heads = torch.zeros_like(head, dtype=torch.float32)
        sums, start = [], 0
        for worker, (count, scale) in enumerate(zip(targets.counts, targets.scales, strict=True)):
            rows = slice(start, start + count)
            start += count
            of_head = None if of_heads is None else of_heads.view(by_worker)[worker]
            gradients = None if of_states is None else _Gradients(of_states[rows], of_head, scale)
            sums.append(loss.of_worker(states[rows], heads[worker], targets.ids[rows], gradients))
        # No views, so that autograd adds to them in place.
        ctx.gradients = (of_states, None if in_place else of_heads)
        ctx.counts, ctx.is_added = targets.counts, in_place
        return torch.stack(sums)

    @staticmethod
    def backward(ctx: Any, of_sums: Tensor) -> tuple[Tensor | None, ...]:
        (of_states, of_heads), ctx.gradients = ctx.gradients, None
        if ctx.is_added and (of_sums != 1).any():  # Only on a CPU, where looking costs nothing.
            raise RuntimeError("fused kernels cannot scale the loss: set train.kernels=plain")
        for of_worker, factor in zip(of_states.split(ctx.counts), of_sums, strict=True):
            of_worker.mul_(factor)
        if of_heads is not None:
            of_heads.view(len(of_sums), -1).mul_(of_sums[:, None])
        return of_states, of_heads, None, None, None
