"""Keeping the experts' loads even, in a way that no micro-batch or layout changes.

The usual loss is the sum over experts of load times mean probability, with the loads of the
micro-batch at hand. Here they are those of the whole previous step. They are then constants, and
the loss is a sum over targets like any other. Independent workers each have loads of their own.
"""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from treadle.architecture.parameters import ParameterSpec
from treadle.model.experts import CHOSEN_EXPERTS, ROUTER_LOGITS, tally
from treadle.model.steps import StepAction, StepSettings
from treadle.parallel.slices import ParameterSlice
from treadle.parallel.workers import Workers
from treadle.recipe.schema import Recipe
from treadle.reports.experts import LOAD_PREFIX
from treadle.training.objectives.base import Objective
from treadle.training.objectives.output import Output

_LOADS_PER_LINE = 1024


class Balance(StepAction):
    """A load is an expert's share of its layer's targets, over the even share."""

    def __init__(self, recipe: Recipe, workers: Workers) -> None:
        shape, train, world = recipe.model.shape(), recipe.train, workers.world.of_worker
        assert shape.experts is not None
        self._layers = [block.layer for block in shape.blocks() if block.experts]
        self._weight, self._z_weight = train.balance_loss or 0.0, train.router_z_loss
        self._group, self._world = world.everyone, workers.world
        size = (len(self._layers), shape.experts.count)
        self._counts = torch.zeros(len(workers.mine), *size, dtype=torch.int64, device=world.device)
        self._loads_every = recipe.logging.every * math.ceil(math.prod(size) / _LOADS_PER_LINE)
        self._logs_all_loads = math.prod(size) <= _LOADS_PER_LINE
        spec = ParameterSpec("balance", size, "biases", "loads", start="ones")
        loads = nn.Parameter(torch.ones(self._counts.shape, device=world.device))
        self._loads = loads.detach()
        self.parts = [
            ParameterSlice(spec, loads, (0, 0), world.size, world.rank, worker, slot)
            for slot, worker in enumerate(workers.mine)
        ]
        """The loads of the last step. Checkpoints hold them as they do a trained parameter."""
        self._kept: dict[int, Tensor] = {}

    def add_to(self, objective: Objective) -> None:
        loss = objective.loss
        objective.loss = lambda output: loss(output) + self._term(output)  # type: ignore[method-assign]

    def before_forward(self, controls: StepSettings) -> None:
        self._counts.zero_()

    def _term(self, output: Output) -> Tensor:
        """Counts a micro-batch's choices, and returns a zero that has the losses' gradient."""
        sizes = output.batch.targets.counts
        chosen, logits = (
            zip(*(of_layer.split(sizes) for of_layer in output.auxiliary(name)), strict=True)
            for name in (CHOSEN_EXPERTS, ROUTER_LOGITS)
        )
        by_worker = zip(self._counts, self._loads, chosen, logits, strict=True)
        totals = torch.stack([self._of_worker(*own) for own in by_worker])
        return (totals - totals.detach()) / len(self._layers)

    def _of_worker(
        self, counts: Tensor, loads: Tensor, chosen: Sequence[Tensor], logits: Sequence[Tensor]
    ) -> Tensor:
        """Each argument has an entry for each layer."""
        total = loads.new_zeros(())
        for count, load, choices, scores in zip(counts, loads, chosen, logits, strict=True):
            count += tally(choices, len(count))
            if self._weight:  # The probabilities sum to 1, so subtracting 1 saves only rounding.
                total = total + self._weight * (scores.softmax(-1) * (load - 1)).sum()
            if self._z_weight:
                total = total + self._z_weight * scores.logsumexp(-1).square().sum()
        return total

    def before_update(self, controls: StepSettings) -> None:
        if self._group is not None:
            dist.all_reduce(self._counts, group=self._group)
        counts = self._counts.float()
        even = counts.mean(dim=-1, keepdim=True)
        self._loads.copy_(torch.where(even > 0, counts / even, 1))

    def keep_metrics(self, step: int) -> None:
        self._kept[step] = self._loads.clone()

    def metrics(self, step: int) -> dict[str, float]:
        """Of the workers' mean loads."""
        loads = self._kept.pop(step, self._loads).cpu().double()
        if self._world.across is not None:
            loads = torch.cat(self._world.gather(loads))
        loads = loads.mean(dim=0).round(decimals=3)
        found = {"expert_load_max": loads.max().item(), "expert_load_min": loads.min().item()}
        if self._logs_all_loads or step == 1 or step % self._loads_every == 0:
            for layer, own in zip(self._layers, loads.tolist(), strict=True):
                found |= {f"{LOAD_PREFIX}{layer}/{number}": x for number, x in enumerate(own)}
        return found
