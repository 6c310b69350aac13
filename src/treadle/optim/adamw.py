"""PyTorch's fused AdamW, applied to parts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from treadle.parallel.slices import ParameterSlice
from treadle.recipe.training import Optimizer


class AdamW:
    def __init__(
        self, parts: Sequence[ParameterSlice], settings: Optimizer, decayed: set[str]
    ) -> None:
        self._settings = settings
        self._updates = torch.zeros(len(parts), device=parts[0].weight.device if parts else None)
        for part, updates in zip(parts, self._updates, strict=True):
            part.state["exp_avg"] = torch.zeros_like(part.weight)
            part.state["exp_avg_sq"] = torch.zeros_like(part.weight)
            part.state["updates"] = updates
        held = [part for part in parts if part.weight.numel()]
        self._decaying = [part for part in held if part.name in decayed]
        self._others = [part for part in held if part.name not in decayed]

    def update(
        self, lr: float | Tensor, weight_decay: float, divisor: Tensor, is_bad: Tensor
    ) -> None:
        # The kernel's loss-scaling inputs clip, and skip a bad step, without the host's help.
        in_kernel = divisor.device.type != "mps"
        if not (self._decaying or self._others) or (not in_kernel and is_bad):
            return
        skips = is_bad.float()
        self._updates.add_(1 - skips)
        for parts, decay in ((self._decaying, weight_decay), (self._others, 0.0)):
            if parts:
                torch._fused_adamw_(
                    [part.master for part in parts],
                    [part.grad if in_kernel else part.grad / divisor for part in parts],
                    [part.state["exp_avg"] for part in parts],
                    [part.state["exp_avg_sq"] for part in parts],
                    [],
                    [part.state["updates"] for part in parts],
                    grad_scale=divisor if in_kernel else None,
                    found_inf=skips if in_kernel else None,
                    amsgrad=False,
                    beta1=self._settings.beta1,
                    beta2=self._settings.beta2,
                    lr=lr,
                    weight_decay=decay,
                    eps=self._settings.eps,
                    maximize=False,
                )
