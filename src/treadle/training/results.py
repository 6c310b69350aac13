"""Putting together `result.json`."""

import platform
from dataclasses import asdict, dataclass
from typing import Any

import torch

from treadle.checkpoint.manifest import RunState
from treadle.parallel.world import World
from treadle.planning.preflight import ResolvedRun
from treadle.run_folder import Result, Status
from treadle.training.choices import HardwarePlan, describe_hardware
from treadle.version import __version__


@dataclass(frozen=True)
class Results:
    prepared: ResolvedRun
    state: RunState
    world: World
    choices: HardwarePlan

    def of(self, status: Status, **details: Any) -> Result:
        """The result as things stand."""
        return Result(
            status,
            self.state.step,
            self.state.tokens,
            initial_val_loss=self.state.initial_val_loss,
            initial_val_metrics=self.state.initial_val_metrics,
            train_seconds=self.state.train_seconds,
            identity=self.prepared.identity,
            versions={
                "treadle": __version__,
                "torch": str(torch.__version__),
                "python": platform.python_version(),
            },
            hardware=describe_hardware(self.world) | asdict(self.choices),
            **details,
        )
