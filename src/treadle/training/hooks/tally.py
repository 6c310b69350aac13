"""Turning what independent workers report of their own steps into the whole batch's figures."""

import torch
import torch.distributed as dist

from treadle.checkpoint.manifest import RunState
from treadle.parallel.world import World
from treadle.planning.cadence import Cadence
from treadle.training.hooks.base import Hook, StepReport


class Tally(Hook):
    """Goes first. Where the workers meet, it corrects the reports since they last did."""

    def __init__(self, world: World, state: RunState, cadence: Cadence) -> None:
        self._world, self._state, self._cadence = world, state, cadence
        self._reports: list[StepReport] = []

    def on_step(self, report: StepReport) -> None:
        world = self._world
        if world.of_worker is world:
            return
        self._reports.append(report)
        if not (report.is_last or self._cadence.meets(report.step)):
            return
        reports, self._reports = self._reports, []
        totals = torch.stack([x for each in reports for x in (each.loss, each.grad_norm)])
        # The order of the terms depends on the length, and must not show in a resumed run's lines.
        dist.all_reduce(totals := totals.double())
        totals = totals.div_(world.size).float()
        # Each rank has counted as if all had read as many tokens as its own workers.
        tokens = zip(*world.gather_counts([each.tokens for each in reports]), strict=True)
        for each, (loss, norm), by_rank in zip(reports, totals.view(-1, 2), tokens, strict=True):
            each.loss, each.grad_norm, each.tokens = loss, norm, sum(by_rank) // world.size
        self._state.tokens = report.tokens
