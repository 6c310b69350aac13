"""Muon: momentum, orthogonalised by Newton-Schulz iterations and scaled to AdamW's update size."""

import math
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from treadle.parallel.slices import ParameterSlice
from treadle.parallel.stacks import alike, stack_or_view, stacked_state
from treadle.parallel.team import Team

_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_ADAMW_UPDATE_RMS = 0.2
_MOMENTUM_RISE = 0.1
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
    """A parameter's last two dimensions are a matrix. Any before them count experts."""

    def __init__(
        self,
        parts: Sequence[ParameterSlice],
        momentum: float,
        decayed: set[str],
        dtype: torch.dtype,
        team: Team,
        warmup_steps: int | None = None,
    ) -> None:
        self._momentum, self._decayed, self._dtype, self._team = momentum, decayed, dtype, team
        self._warmup_steps = warmup_steps
        self._updates = parts[0].weight.new_zeros(len(parts))
        if warmup_steps:
            for part, updates in zip(parts, self._updates, strict=True):
                part.state["updates"] = updates

        def kind_of(part: ParameterSlice) -> Hashable:
            return part.size, team.boxes[part]

        def most(part: ParameterSlice) -> int:
            owners = team.size if self._is_shared(part) else 1
            return owners * max(1, _STACK_ELEMENTS // part.spec.values)

        self._stacks = [
            (own, stacked_state(own, "momentum")) for own in alike(parts, kind_of, most)
        ]

    def update(
        self, lr: float | Tensor, weight_decay: float, divisor: Tensor, is_bad: Tensor
    ) -> None:
        is_good = (~is_bad).float()
        momentum = self._next_momentum(is_good)
        uptake, kept = (1 - momentum) * is_good, 1 - lr * weight_decay * is_good
        for parts, momenta in self._stacks:
            # The gradients become Nesterov's directions, and then the updates, in place.
            stack = stack_or_view([part.grad for part in parts]).div_(divisor).nan_to_num_(0, 0, 0)
            stack.lerp_(momenta.lerp_(stack, uptake), momentum)
            if self._is_shared(parts[0]):
                rounded = stack.to(self._dtype)
                self._team.apply(self._orthogonalise, rounded, like=parts[0])
                stack.copy_(rounded)
            else:
                self._orthogonalise(stack)
            size = _ADAMW_UPDATE_RMS * math.sqrt(max(parts[0].size[-2:]))
            stack.mul_(-lr * size * is_good)
            decaying = [part.master for part in parts if part.name in self._decayed]
            if weight_decay and decaying:
                torch._foreach_mul_(decaying, kept)
            torch._foreach_add_([part.master for part in parts], stack.unbind())

    def _next_momentum(self, is_good: Tensor) -> float | Tensor:
        """The updates are counted on the device, where a CUDA graph can follow them."""
        if not self._warmup_steps:
            return self._momentum
        rise = min(_MOMENTUM_RISE, self._momentum)
        updates = self._updates.add_(is_good).max()  # An empty slice's count is not restored.
        risen = updates * (rise / self._warmup_steps)
        return risen.add_(self._momentum - rise).clamp_(max=self._momentum)

    def _is_shared(self, part: ParameterSlice) -> bool:
        """Experts that are dealt out whole stay where they are."""
        boxes = set(self._team.boxes[part])
        whole = tuple((0, length) for length in part.size[-2:])
        are_dealt_out = len(part.size) > 2 and len(boxes) > 1
        return self._team.size > 1 and not (are_dealt_out and all(b[-2:] == whole for b in boxes))

    def _orthogonalise(self, stack: Tensor) -> None:
        if stack.numel():
            count = max(1, _STACK_ELEMENTS // math.prod(stack.shape[-2:]))
            for matrices in stack.flatten(0, -3).split(count):
                matrices.copy_(orthogonalise(matrices.to(self._dtype)))
