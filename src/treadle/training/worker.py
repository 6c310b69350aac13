"""A process's model, optimizer and rows: one worker, or several packed."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from treadle.devices.torch_settings import seed_draws
from treadle.kernels.cpu.heap import return_freed_memory
from treadle.model.decoder import Decoder
from treadle.model.steps import StepAction, StepSettings
from treadle.optim.optimizer import Optimizer
from treadle.parallel.exchange import Exchange
from treadle.parallel.sharding import set_last_micro_batch
from treadle.parallel.slices import ParameterSlice
from treadle.parallel.world import World
from treadle.training.feed import DataParallelRanks, StepBatch
from treadle.training.objectives.base import Objective
from treadle.training.second_model import FrozenModel


@dataclass
class Worker:
    model: Decoder
    parts: list[ParameterSlice]
    optimizer: Optimizer
    objective: Objective
    actions: list[StepAction]
    """The objective is one of them."""
    readers: DataParallelRanks
    world: World
    second_model: FrozenModel | None = None
    is_graphed: bool = False
    last_work: StepBatch | None = field(default=None, init=False)

    @property
    def exchange(self) -> Exchange | None:
        return next((action for action in self.actions if isinstance(action, Exchange)), None)

    def learn(self, work: StepBatch, controls: StepSettings) -> tuple[Tensor, Tensor]:
        """The passes and the update."""
        losses = self.accumulate(work)
        self.before_update(controls)
        self.seed("update", controls.step)
        return self.update(controls, losses)

    def seed(self, *key: int | str) -> None:
        """For plug-ins' random numbers. Copies of the weights stay equal only under one key."""
        seed_draws(self.world.device, self.objective.context.recipe.seed, *key)

    def before_update(self, controls: StepSettings) -> None:
        for action in self.actions:
            action.before_update(controls)

    def accumulate(self, work: StepBatch) -> Tensor:
        """Sum the gradients of all passes, and return each packed worker's scaled loss."""
        self.last_work = work
        losses = []
        for number, inputs in enumerate(work.passes, 1):
            set_last_micro_batch(self.model, number == len(work.passes))
            sums = self.objective.training_pass(inputs, work)
            _scaled(sums, work.scales).sum().backward()
            losses.append(sums.detach())
            self.world.ticks += 1
        return _scaled(torch.stack(losses).sum(dim=0), work.scales)

    def update(
        self, controls: StepSettings, losses: Tensor, lr: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the loss and the gradient norm: the batch's, or this rank's workers' mean."""
        shares = losses / self.world.of_worker.size
        totals = self.optimizer.update(controls, shares, lr).mean(dim=1)
        self.model.zero_grad()
        return totals[0], totals[1]

    def drop_passes(self) -> None:
        """After an error in their middle."""
        self.model.zero_grad()
        gc.collect()  # The error's frames held the activations.
        torch.cuda.empty_cache()  # cuBLAS and the driver get nothing of what PyTorch has cached.

    def finish_transfers(self) -> None:
        for action in self.actions:
            action.finish_transfers()

    def release(self) -> None:
        """Give up the tensors for good. Reference cycles could keep them long into the next run."""
        self.model.zero_grad()
        parts = [*self.parts, *(self.second_model.parts if self.second_model else ())]
        held = [x for part in parts for x in (part.tensors() | part.shared).values()]
        for storage in [x.untyped_storage() for x in held]:
            if storage.resizable():
                storage.resize_(0)
        for part in self.parts:
            part.state.clear()
            part.shared.clear()
        self.parts.clear()
        return_freed_memory()

    @contextmanager
    def rerun(self) -> Iterator[None]:
        """An uncompiled pass over the last step's first rows, whose gradients are then dropped."""
        work = self.last_work
        assert work is not None
        try:
            with self.model.ops.uncompiled():
                self.accumulate(StepBatch(work.passes[:1], work.scales, work.tokens))
            yield
        finally:
            self.model.zero_grad()


def _scaled(sums: Tensor, scales: tuple[float, ...]) -> Tensor:
    return torch.stack([total * scale for total, scale in zip(sums, scales, strict=True)])
