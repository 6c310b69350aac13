"""Two heads and the divergence between their predictions, a chunk of logits at a time."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.model.chunks import chunk_rows, divergence_rows
from treadle.model.operations import Operations


@dataclass(frozen=True)
class Predictor:
    """What a model's logits are made of."""

    states: Tensor
    """[targets, width]"""
    head: Tensor
    cap: float | None = None


class Measures(NamedTuple):
    """For each target. They have no gradients."""

    divergence: Tensor
    cross_entropy: Tensor
    teacher_cross_entropy: Tensor


@dataclass(frozen=True)
class Divergence:
    """The generalised Jensen-Shannon divergence, mixed with the targets' cross-entropy.

    With m = (1 - beta) student + beta teacher, it is beta KL(teacher, m) + (1 - beta)
    KL(student, m). At a `beta` of 0 it is KL(teacher, student), and at 1 KL(student, teacher).
    """

    ops: Operations
    beta: float
    temperature: float
    cross_entropy_share: float

    def __call__(
        self, student: Predictor, teacher: Predictor, ids: Tensor
    ) -> tuple[Tensor, Measures]:
        """The loss summed over the targets. As in `FusedLoss`, its gradients are made at once."""
        total, measures = _Fused.apply(  # type: ignore[no-untyped-call]
            student.states, student.head, student.cap, teacher, ids, self, torch.is_grad_enabled()
        )
        return total, Measures(*measures)

    def of_logits(
        self, student: Tensor, teacher: Tensor, ids: Tensor, *, learns: bool
    ) -> tuple[Tensor, Tensor | None]:
        """[3, rows] measures, and the loss's gradient by the student's logits."""
        cells = torch.arange(len(ids), device=ids.device), ids
        log_s, log_t = student.log_softmax(1), teacher.log_softmax(1)
        cross_entropies, untempered = (-log_s[cells], -log_t[cells]), log_s
        if self.temperature != 1:
            log_s, log_t = ((each / self.temperature).log_softmax(1) for each in (log_s, log_t))
        divergence, gradient = self._of_log_probs(log_s, log_t)
        measures = torch.stack([divergence, *cross_entropies])
        if not learns:
            return measures, None
        share = self.cross_entropy_share
        if self.temperature != 1 or share:
            gradient *= (1 - share) / self.temperature
        if share:
            gradient.add_(_exp(untempered), alpha=share)
            gradient[cells] -= share
        return measures, gradient

    def _of_log_probs(self, log_s: Tensor, log_t: Tensor) -> tuple[Tensor, Tensor]:
        beta, s = self.beta, _exp(log_s)
        if beta == 0:
            t = _exp(log_t)
            return (log_t - log_s).mul_(t).sum(1), s.sub_(t)
        if beta == 1:
            terms = (log_s - log_t).mul_(s)
            divergence = of_student = terms.sum(1)
        else:
            log_m = torch.logaddexp(log_s + math.log1p(-beta), log_t + math.log(beta))
            terms = (log_s - log_m).mul_(s).mul_(1 - beta)
            of_student = terms.sum(1)
            divergence = of_student + beta * (log_t - log_m).mul_(_exp(log_t)).sum(1)
        return divergence, terms.addcmul_(s, of_student[:, None], value=-1)


def _exp(x: Tensor) -> Tensor:
    return (x * math.log2(math.e)).exp2_()  # On some CPUs four times as fast as exp.


def _capped(logits: Tensor, cap: float | None) -> Tensor:
    return logits.float() if cap is None else cap * torch.tanh(logits.float() / cap)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        head: Tensor,
        cap: float | None,
        teacher: Predictor,
        ids: Tensor,
        loss: Divergence,
        learns: bool,
    ) -> tuple[Tensor, Tensor]:
        of_states = torch.empty_like(states) if learns else None
        head_learns = learns and ctx.needs_input_grad[1]
        of_head = torch.zeros_like(head, dtype=torch.float32) if head_learns else None
        # Rows that only pad the teacher's table are left out of its distribution.
        head, teachers_head = head.to(states.dtype), teacher.head[: len(head)]
        measures = states.new_empty(3, len(states), dtype=torch.float32)
        device = states.device.type
        most_rows, at_once = chunk_rows(device, len(head)), divergence_rows(device, len(head))
        for start in range(0, len(states), most_rows):
            rows = slice(start, start + most_rows)
            logits = loss.ops.matmul(states[rows], head.T)
            taught = loss.ops.matmul(teacher.states[rows], teachers_head.T)
            for first in range(0, len(logits), at_once):
                few = slice(first, first + at_once)
                ours, theirs = _capped(logits[few], cap), _capped(taught[few], teacher.cap)
                measured, gradient = loss.of_logits(ours, theirs, ids[rows][few], learns=learns)
                measures[:, rows][:, few] = measured
                if gradient is not None:
                    logits[few] = gradient if cap is None else gradient * (1 - (ours / cap) ** 2)
            if of_states is not None:
                of_states[rows] = loss.ops.matmul(logits, head)
            if of_head is not None:
                loss.ops.add_matmul(of_head, logits.T, states[rows])
        ctx.gradients = of_states, of_head
        ctx.mark_non_differentiable(measures)
        share = loss.cross_entropy_share
        return ((1 - share) * measures[0] + share * measures[1]).sum(), measures

    @staticmethod
    def backward(ctx: Any, of_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        (of_states, of_head), ctx.gradients = ctx.gradients, None
        of_head = None if of_head is None else of_head.mul_(of_total)
        return of_states.float().mul_(of_total), of_head, None, None, None, None, None
