"""PyTorch's fused AdamW, applied to parts."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from treadle.parallel.slices import ParameterSlice
from treadle.recipe.training import Optimizer


class AdamW:
    def __init__(
        self, parts: Sequence[ParameterSlice], settings: Optimizer, decayed: set[str]
    ) -> None:
        self._settings = settings
        for part in parts:
            part.state["exp_avg"] = torch.zeros_like(part.weight)
            part.state["exp_avg_sq"] = torch.zeros_like(part.weight)
            part.state["updates"] = part.weight.new_zeros(())
        held = [part for part in parts if part.weight.numel()]
        self._decaying = [part for part in held if part.name in decayed]
        self._others = [part for part in held if part.name not in decayed]

    def update(self, lr: float, weight_decay: float, divisor: Tensor, is_bad: Tensor) -> None:
        for parts, decay in ((self._decaying, weight_decay), (self._others, 0.0)):
            if parts:
                self._update(parts, lr, decay, divisor, is_bad)

    def _update(
        self,
        parts: list[ParameterSlice],
        lr: float,
        weight_decay: float,
        divisor: Tensor,
        is_bad: Tensor,
    ) -> None:
        grads = [part.grad for part in parts]
        # The kernel's loss-scaling inputs clip, and skip a bad step, without the host's help.
        in_kernel = divisor.device.type != "mps"
        if not in_kernel:
            if is_bad:
                return
            grads = [grad / divisor for grad in grads]
        adamw(
            [part.master for part in parts],
            grads,
            [part.state["exp_avg"] for part in parts],
            [part.state["exp_avg_sq"] for part in parts],
            [],
            [part.state["updates"] for part in parts],
            fused=True,
            grad_scale=divisor if in_kernel else None,
            found_inf=is_bad.float() if in_kernel else None,
            amsgrad=False,
            beta1=self._settings.beta1,
            beta2=self._settings.beta2,
            lr=lr,
            weight_decay=weight_decay,
            eps=self._settings.eps,
            maximize=False,
        )
