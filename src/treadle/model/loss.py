"""The head and the cross-entropy, fused so that only one chunk of logits exists at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.model.chunks import chunk_rows

Matmul = Callable[[Tensor, Tensor], Tensor]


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
        positions = np.flatnonzero(counted)
        ids = torch.from_numpy(targets.reshape(-1)[positions])
        return cls(torch.from_numpy(positions), ids, tuple(counted.sum(axis=1).tolist()), scales)


def _log_partition(logits: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """The log of the sum of exponentials, and the target's logit (0 where it is not here)."""
    is_here = (ids >= 0) & (ids < logits.shape[1])
    chosen = logits.gather(1, (ids * is_here)[:, None])[:, 0].float() * is_here
    return logits.float().logsumexp(dim=1), chosen


def _into_gradient(logits: Tensor, ids: Tensor, log_sum: Tensor, z_weight: Tensor) -> None:
    """Overwrite the logits with the gradient of loss + z_loss * log_sum ** 2."""
    gradient = (logits - log_sum[:, None]).exp_().mul_(z_weight[:, None])
    is_target = torch.arange(logits.shape[1], device=ids.device) == ids[:, None]
    logits.copy_(gradient.sub_(is_target.to(gradient.dtype)))


class WholeVocabulary:
    """Tensor parallelism replaces this with one that knows the other ranks' parts."""

    first_id = 0

    def combine(self, log_sum: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        return log_sum, chosen


class FusedLoss:
    """Gives each worker's summed cross-entropy.

    With gradients on, the backward pass of each chunk runs at once, while its logits exist.
    `backward()` on the result's sum then yields the gradients of the scaled loss and z-loss.
    """

    def __init__(self) -> None:
        self.z_loss = 0.0
        self.matmul: Matmul = torch.mm
        self.vocabulary = WholeVocabulary()
        self._log_partition = _log_partition
        self._into_gradient = _into_gradient

    def compile(self) -> None:
        self._log_partition = torch.compile(_log_partition, dynamic=True)
        self._into_gradient = torch.compile(_into_gradient, dynamic=True)

    def __call__(self, hidden: Tensor, head: Tensor, targets: Targets) -> Tensor:
        states = hidden.flatten(0, -2)
        if len(targets.positions) < len(states):
            states = states.index_select(0, targets.positions)
        sums: Tensor = _Fused.apply(states, head, targets, self, torch.is_grad_enabled())
        return sums

    def of_worker(
        self, states: Tensor, head: Tensor, ids: Tensor, gradients: "_Gradients | None"
    ) -> Tensor:
        total = states.new_zeros((), dtype=torch.float32)
        head = head.to(states.dtype)
        ids = ids - self.vocabulary.first_id
        most_rows = chunk_rows(states.device.type, len(head))
        for start in range(0, len(states), most_rows):
            rows = slice(start, start + most_rows)
            logits = self.matmul(states[rows], head.T)
            log_sum, chosen = self.vocabulary.combine(*self._log_partition(logits, ids[rows]))
            total += (log_sum - chosen).sum()
            if gradients is not None:
                self._into_gradient(logits, ids[rows], log_sum, 1 + 2 * self.z_loss * log_sum)
                gradients.states[rows] = self.matmul(logits, head)
                if gradients.head is not None:
                    gradients.head.add_(self.matmul(logits.T, states[rows]), alpha=gradients.scale)
        if gradients is not None:
            gradients.states.mul_(gradients.scale)
        return total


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
        heads = head.view(len(targets.counts), *head.shape[-2:])
        of_states = torch.empty_like(states, dtype=torch.float32) if learns else None
        head_learns = learns and ctx.needs_input_grad[1]
        of_heads = torch.zeros_like(heads, dtype=torch.float32) if head_learns else None
        sums, start = [], 0
        for worker, (count, scale) in enumerate(zip(targets.counts, targets.scales, strict=True)):
            rows = slice(start, start + count)
            start += count
            of_head = None if of_heads is None else of_heads[worker]
            gradients = None if of_states is None else _Gradients(of_states[rows], of_head, scale)
            sums.append(loss.of_worker(states[rows], heads[worker], targets.ids[rows], gradients))
        ctx.gradients = (of_states, None if of_heads is None else of_heads.view(head.shape))
        return torch.stack(sums)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return (*gradients, None, None, None)
