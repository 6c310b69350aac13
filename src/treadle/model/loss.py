"""The head and the cross-entropy, fused so that only one chunk of logits exists at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.model.chunks import chunk_rows
from treadle.model.operations import Operations


@dataclass(frozen=True)
class Targets:
    """The positions of a batch that count, worker by worker."""

    positions: Tensor
    """Indices into the flattened batch."""
    ids: Tensor
    counts: tuple[int, ...]
    """How many of them each worker has."""
    scales: tuple[float, ...]
    """The gradient that each worker's sum is expected to get, and is applied before rounding."""
    weights: Tensor | None = None
    """A constant factor on each one's loss. Default: 1."""
    is_whole_loss: bool = False
    """A promise that one backward pass follows, with `scales` as the gradient."""

    @classmethod
    def of(cls, targets: NDArray[np.int64], scales: tuple[float, ...] = (1.0,)) -> "Targets":
        """Leave out the negative ids of a [sequences, length] array."""
        counted = targets.reshape(len(scales), -1) >= 0
        counts = tuple(int(np.count_nonzero(of_worker)) for of_worker in counted)
        ids, positions = targets.reshape(-1), np.flatnonzero(counted)
        if len(positions) < len(ids):
            ids = ids[positions]
        return cls(torch.from_numpy(positions), torch.from_numpy(ids), counts, scales)

    def select(self, values: Tensor) -> Tensor:
        """Those of [sequences, length, ...] values that lie at the targets."""
        flat = values.flatten(0, 1)
        return flat.index_select(0, self.positions) if len(self.positions) < len(flat) else flat


class WholeVocabulary:
    """Tensor parallelism replaces this with one that knows the other ranks' parts."""

    first_id = 0
    ranks = 1

    def combine(self, log_sum: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        return log_sum, chosen


class FusedLoss:
    """Gives each worker's summed cross-entropy. Its gradient has that of the z-loss too.

    With gradients on, the backward pass of each chunk runs at once, while its logits exist.
    `backward()` then only scales those gradients.
    """

    def __init__(self) -> None:
        self.z_loss = 0.0
        self.cap: float | None = None
        """The logits are cap * tanh(logits / cap)."""
        self.vocabulary = WholeVocabulary()
        self.ops = Operations()
        self.trained_rows: Tensor | None = None
        """If only these rows of the head learn, the gradient is summed for them alone."""

    def head_sums(self, head: Tensor) -> Tensor:
        """Zeros, to which the chunks add the head's gradient."""
        trained = head if self.trained_rows is None else head[self.trained_rows]
        return torch.zeros_like(trained, dtype=torch.float32)

    def head_gradient(self, sums: Tensor | None, rows: int, dtype: torch.dtype) -> Tensor | None:
        if sums is None or self.trained_rows is None:
            return sums
        whole = sums.new_zeros(rows, sums.shape[1], dtype=dtype)
        return whole.index_copy_(0, self.trained_rows, sums.to(dtype))

    def __call__(self, hidden: Tensor, head: Tensor, targets: Targets) -> Tensor:
        states, learns = targets.select(hidden), torch.is_grad_enabled()
        sums: Tensor = _Fused.apply(states, head, targets, self, learns)  # type: ignore[no-untyped-call]
        return sums

    def log_probs(self, hidden: Tensor, head: Tensor, targets: Targets) -> Tensor:
        """Each target's log-probability. A head that learns has its logits made twice."""
        states, learns = targets.select(hidden), torch.is_grad_enabled()
        values: Tensor = _LogProbs.apply(states, head, targets, self, learns)  # type: ignore[no-untyped-call]
        return values

    def by_chunk(
        self, states: Tensor, head: Tensor, targets: Targets, gradients: "_Gradients | None"
    ) -> Iterator[tuple[int, slice, Tensor]]:
        """Each chunk's worker, its place among the targets, and their cross-entropies."""
        by_worker = (len(targets.counts), *head.shape[-2:])
        ids, end = targets.ids - self.vocabulary.first_id, 0
        for worker, count in enumerate(targets.counts):
            own_head = head.view(by_worker)[worker].to(states.dtype)
            most_rows = chunk_rows(states.device.type, len(own_head), count)
            first, end = end, end + count
            for start in range(first, end, most_rows):
                rows = slice(start, min(start + most_rows, end))
                of_rows = gradients.of_chunk(worker, rows) if gradients else None
                yield worker, rows, self._of_chunk(states[rows], own_head, ids[rows], of_rows)

    def _of_chunk(
        self, states: Tensor, head: Tensor, ids: Tensor, gradients: "_ChunkGradients | None"
    ) -> Tensor:
        logits = self.ops.matmul(states, head.T)
        is_here = (ids >= 0) & (ids < len(head))
        # Indexed, because on a CPU `scatter_` takes all of a bf16 tensor to fp32 and back.
        cells = torch.arange(len(ids), device=ids.device), ids * is_here
        at_target = logits[cells].float()
        if self.cap is not None:
            at_target = self.cap * torch.tanh(at_target / self.cap)
        if gradients is None:
            tops, sums = self.ops.sum_exponentials(logits, self.cap)
        else:
            logits, tops, sums = self.ops.exponentiate(logits, self.cap)
        log_sum, chosen = self.vocabulary.combine(tops + sums.log(), at_target * is_here)
        if gradients is not None:
            # The logits' gradient is factor * exponential - one-hot. Each row's factor is applied
            # to the narrow side of the products, which saves a pass over the logits.
            factor = (tops - log_sum).exp() * (1 + 2 * gradients.z_loss * log_sum)
            factor = factor.clamp(min=1e-20)
            of_target = (at_target - tops).exp() - is_here / factor
            if self.cap is not None:
                of_target *= 1 - (at_target / self.cap).square()
            logits[cells] = of_target.to(logits.dtype)
            factor = factor[:, None] * gradients.scale
            if gradients.states is not None:
                torch.mul(self.ops.matmul(logits, head), factor, out=gradients.states)
            if gradients.head is not None and self.trained_rows is not None:
                gradients.head.addmm_(logits[:, self.trained_rows].T.float(), states * factor)
            elif gradients.head is not None:
                self.ops.add_matmul(gradients.head, logits.T, (states * factor).to(states.dtype))
        return log_sum - chosen


@dataclass(frozen=True)
class _ChunkGradients:
    states: Tensor | None
    head: Tensor | None
    scale: float | Tensor
    """One for all rows, or [rows, 1]."""
    z_loss: float


@dataclass(frozen=True)
class _Gradients:
    """Where the states' gradient is written and the head's is added, and what scales them."""

    states: Tensor | None
    head: Tensor | None
    scales: tuple[float, ...]
    weights: Tensor | None = None
    z_loss: float = 0.0

    def of_chunk(self, worker: int, rows: slice) -> _ChunkGradients:
        scale, head = self.scales[worker], self.head
        return _ChunkGradients(
            None if self.states is None else self.states[rows],
            None if head is None else head.view(len(self.scales), *head.shape[-2:])[worker],
            scale if self.weights is None else self.weights[rows, None] * scale,
            self.z_loss,
        )


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, states: Tensor, head: Tensor, targets: Targets, loss: FusedLoss, learns: bool
    ) -> Tensor:
        weights = targets.weights
        if weights is not None and weights.requires_grad:
            raise ValueError("weights are constants: detach them, or multiply `log_probs`")
        of_states = torch.empty_like(states, dtype=torch.float32) if learns else None
        head_learns = learns and ctx.needs_input_grad[1]
        earlier = loss.ops.gradient_so_far(head) if head_learns and targets.is_whole_loss else None
        in_place = earlier is not None
        of_heads = earlier
        if head_learns and not in_place:
            of_heads = loss.head_sums(head)
        gradients = _Gradients(of_states, of_heads, targets.scales, weights, loss.z_loss)
        sums = states.new_zeros(len(targets.counts), dtype=torch.float32)
        for worker, rows, losses in loss.by_chunk(
            states, head, targets, gradients if learns else None
        ):
            sums[worker].add_((losses if weights is None else losses * weights[rows]).sum())
        # No views, so that autograd adds to them in place.
        ctx.gradients, ctx.targets = (of_states, None if in_place else of_heads), targets
        ctx.whole = partial(loss.head_gradient, rows=len(head), dtype=head.dtype)
        return sums

    @staticmethod
    def backward(ctx: Any, of_sums: Tensor) -> tuple[Tensor | None, ...]:
        (of_states, of_heads), ctx.gradients, targets = ctx.gradients, None, ctx.targets
        if targets.is_whole_loss:
            return of_states, ctx.whole(of_heads), None, None, None
        for worker, of_worker in enumerate(of_states.split(targets.counts)):
            factor = of_sums[worker] / targets.scales[worker]
            of_worker.mul_(factor)
            if of_heads is not None:
                of_heads.view(len(of_sums), -1)[worker].mul_(factor)
        return of_states, ctx.whole(of_heads), None, None, None


class _LogProbs(torch.autograd.Function):
    """A state's gradient is known but for a factor. The head's must wait for all the factors."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, head: Tensor, targets: Targets, loss: FusedLoss, learns: bool
    ) -> Tensor:
        of_states = torch.empty_like(states, dtype=torch.float32) if learns else None
        gradients = _Gradients(of_states, None, (-1.0,) * len(targets.counts)) if learns else None
        values = states.new_empty(len(states), dtype=torch.float32)
        for _, rows, losses in loss.by_chunk(states, head, targets, gradients):
            values[rows] = -losses
        ctx.save_for_backward(states, head, of_states)
        ctx.targets, ctx.loss = targets, loss
        return values

    @staticmethod
    def backward(ctx: Any, of_values: Tensor) -> tuple[Tensor | None, ...]:
        (states, head, of_states), targets, of_head = ctx.saved_tensors, ctx.targets, None
        if ctx.needs_input_grad[1]:
            of_head = ctx.loss.head_sums(head)
            gradients = _Gradients(None, of_head, (-1.0,) * len(targets.counts), of_values)
            for _ in ctx.loss.by_chunk(states, head, targets, gradients):
                pass
        of_head = ctx.loss.head_gradient(of_head, len(head), head.dtype)
        return of_states * of_values[:, None], of_head, None, None, None
