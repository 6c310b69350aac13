"""One worker's update: clip, skip what is not finite, and apply each part's rule."""

from collections.abc import Sequence
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from treadle.model.steps import StepSettings
from treadle.optim.adamw import AdamW
from treadle.optim.muon import Muon
from treadle.optim.plugin_rule import PluginRule
from treadle.parallel.slices import ParameterSlice
from treadle.parallel.team import Team
from treadle.plugins.choosing import chosen_class
from treadle.recipe import training


class UpdateRule(Protocol):
    """Keeps whatever must survive a restart in `ParameterSlice.state`."""

    def update(self, lr: float, weight_decay: float, divisor: Tensor, is_bad: Tensor) -> None:
        """Use the gradients over `divisor`. If `is_bad`, change nothing."""


def total_norm(tensors: Sequence[Tensor]) -> Tensor:
    # A CPU takes a whole tensor's norm in one thread, and in sums so long that they lose terms.
    by_row = [torch.linalg.vector_norm(x, dim=-1) if x.is_cpu else x for x in tensors]
    return torch.nn.utils.get_total_norm(by_row)


class Optimizer:
    def __init__(
        self,
        parts: Sequence[ParameterSlice],
        settings: training.Optimizer,
        dtype: torch.dtype = torch.float32,
        group: dist.ProcessGroup | None = None,
        per_node: int = 1,
    ) -> None:
        """`group` is the ranks among which this worker's parameters are split or copied."""
        parts = [part for part in parts if part.parameter.requires_grad]
        self._counted = [part for part in parts if part.is_first_copy and part.weight.numel()]
        self._device = parts[0].weight.device
        self._clip, self._group = settings.clip, group
        decayed = {part.name for part in parts if part.spec.kind in settings.decayed}
        self._rules: list[UpdateRule] = []
        if settings.plugin_name:
            offered = chosen_class("optimizer", settings)
            self._rules.append(PluginRule(offered(), parts, decayed, group))
            return
        if settings.name == "muon":
            assert settings.momentum is not None, "the recipe is not resolved"
            matrices = [part for part in parts if part.spec.kind == "matrices"]
            parts = [part for part in parts if part.spec.kind != "matrices"]
            team = Team(matrices, group, per_node)
            self._rules.append(Muon(matrices, settings.momentum, decayed, dtype, team))
        self._rules.append(AdamW(parts, settings, decayed))

    def update(self, controls: StepSettings, loss: Tensor) -> tuple[Tensor, Tensor]:
        """Given this rank's share of the loss, return the whole loss and the gradient's norm."""
        counted = [part.grad for part in self._counted]
        # The norm of nothing would lie on the host, and moving it would wait for the device.
        norm = total_norm(counted) if counted else torch.zeros((), device=self._device)
        totals = torch.stack([loss.to(self._device), norm.square()])
        if self._group is not None:
            dist.all_reduce(totals, group=self._group)
        loss, norm = totals[0], totals[1].sqrt()
        norm = torch.where(loss.isfinite(), norm, torch.nan)
        is_bad = ~norm.isfinite()
        divisor = ((norm + 1e-6) / self._clip).clamp(min=1) if self._clip else torch.ones_like(norm)
        for rule in self._rules:
            rule.update(controls.lr, controls.weight_decay, divisor, is_bad)
        return loss, norm
