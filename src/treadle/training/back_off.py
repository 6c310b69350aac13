"""What `micro_batch_size: auto` does when memory runs out in a step's passes."""

import math
from dataclasses import replace
from typing import Any

from treadle.console import warn
from treadle.devices.choice import is_out_of_memory
from treadle.errors import TreadleError
from treadle.files import read_manifest, write_json
from treadle.model.steps import StepAction, StepSettings
from treadle.parallel.world import World
from treadle.planning.preflight import ResolvedRun
from treadle.run_folder import RunFolder
from treadle.training.choices import HardwarePlan, is_for_this_hardware, record

_FORMAT = 1


class BackOff(StepAction):
    """It goes before the other actions, and so knows whether the step has changed anything yet."""

    def __init__(self, prepared: ResolvedRun, folder: RunFolder, world: World) -> None:
        self._prepared, self._folder, self._world = prepared, folder, world
        self._step_in_passes: int | None = None

    def before_forward(self, controls: StepSettings) -> None:
        self._step_in_passes = controls.step

    def before_update(self, controls: StepSettings) -> None:
        self._step_in_passes = None

    def after(self, error: Exception, choices: HardwarePlan) -> HardwarePlan:
        """The choices with which this process takes the step again. If it cannot, this raises."""
        recipe, step, self._step_in_passes = self._prepared.recipe, self._step_in_passes, None
        if step is None or recipe.train.micro_batch_size != "auto" or not is_out_of_memory(error):
            raise error
        reading = self._prepared.timeline.stages.at(step)
        workers = recipe.workers // choices.layout.workers
        if (each := choices.micro_batch_in(reading) // workers) > 1:
            size = workers * math.ceil(each / 2)
            smaller, remedy = choices.with_micro_batch(reading, size), f"micro-batch {size}"
        elif not choices.recompute and recipe.train.recompute_every != 1:
            smaller, remedy = replace(choices, recompute=True), "activation checkpointing"
        else:
            raise error
        # Other ranks wait in the broken pass's collectives, FSDP2 is left in its middle, gossip
        # mixes weights during it, and recomputation is built into the model.
        is_alone = self._world.size == 1 and not (recipe.parallel.cpu_offload or recipe.gossip)
        if is_alone and smaller.recompute == choices.recompute:
            warn(f"memory ran out in step {step}, which is taken again with {remedy}.")
            return smaller
        self._folder.checkpoints.mkdir(exist_ok=True)
        stored = {"format_version": _FORMAT, **record(smaller, self._prepared, self._world)}
        write_json(self._folder.backed_off, stored)
        raise TreadleError(
            f"Memory ran out in step {step}. The next attempt goes on with {remedy}."
        ) from error


def backed_off(prepared: ResolvedRun, folder: RunFolder, world: World) -> dict[str, Any] | None:
    """The choices that an attempt on this hardware left for the next one."""
    if not folder.backed_off.exists():
        return None
    stored = read_manifest(folder.backed_off, _FORMAT)
    return stored if is_for_this_hardware(stored, prepared, world) else None
