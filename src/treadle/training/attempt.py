"""One process's attempt at a run: from taking the folder to recording how it ended."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import torch

from treadle.checkpoint.reader import open_checkpoint
from treadle.console import note
from treadle.devices.choice import is_out_of_memory
from treadle.devices.torch_settings import default_settings, override
from treadle.errors import CheckpointError, InputError, TreadleError
from treadle.kernels.cpu.heap import keeping_freed_memory
from treadle.locks import folder_lock
from treadle.parallel.watchdog import Watchdog
from treadle.parallel.world import World, join_world
from treadle.planning.disk_room import check_room
from treadle.planning.preflight import ResolvedRun
from treadle.planning.recording import as_continued
from treadle.planning.resume import Start, check_folder, find_start
from treadle.recipe.training import Train
from treadle.run_folder import Result, RunFolder
from treadle.training.back_off import backed_off
from treadle.training.choices import choose
from treadle.training.folder_entry import enter_folder
from treadle.training.hooks.base import Hook
from treadle.training.hooks.benchmarks import Spawn
from treadle.training.hooks.best import bring_best
from treadle.training.restore import first_position
from treadle.training.results import Results
from treadle.training.stopping import Stopper
from treadle.training.trainer import Trainer

_OUT_OF_MEMORY = (
    "The device ran out of memory. Set a smaller train.micro_batch_size, which does not change "
    "the result, or train.recompute_every=1; when fine-tuning, lora.rank=16 needs far less, and "
    "lora.base=nf4 less again. `treadle plan` estimates each."
)


@default_settings()
def attempt(
    prepared: ResolvedRun,
    folder: RunFolder,
    continue_from: Path | None,
    stopper: Stopper,
    hooks: Sequence[Hook],
    spawn: Spawn | None,
) -> Result:
    recipe = prepared.recipe
    world = join_world(recipe.train.device, recipe.parallel.timeout)
    identities = world.gather(prepared.identity)
    if others := [rank for rank, identity in enumerate(identities) if identity != identities[0]]:
        raise InputError(
            f"Rank {others[0]} sees another recipe or other data than rank 0. "
            "Put both on a file system that all nodes share."
        )
    with ExitStack() as held:
        _configure(recipe.train, world.device, held)

        def take_folder() -> None:
            folder.require_usable()
            if not folder.path.is_dir():  # Bad input leaves no folder behind.
                check_folder(prepared, folder.path, continue_from)
            held.enter_context(folder_lock(folder.path))

        world.on_main(take_folder)
        start = _sound_start(prepared, folder, continue_from, world)
        if isinstance(start, Result):
            note(f"{folder.path} has already {start.status}.")
            return start
        checkpoint = open_checkpoint(start.checkpoint) if start.checkpoint else None
        prepared = as_continued(prepared, checkpoint)
        recorded = checkpoint.manifest.choices if checkpoint else None
        recorded = world.on_main(partial(backed_off, prepared, folder, world)) or recorded
        choices = world.on_main(partial(choose, prepared, world, recorded))
        state, stream = first_position(prepared, checkpoint)
        world.on_main(partial(enter_folder, prepared, folder, start))
        if checkpoint and recipe.train.final_model == "best":
            world.on_main(partial(bring_best, checkpoint, folder))
        state.best = [best for best in state.best if folder.checkpoint(best.step).exists()]

        results = Results(prepared, state, world, choices)

        def record_failure(reason: str) -> None:
            with suppress(OSError):  # A full disk may be the very reason.
                folder.write_result(results.of("failed", reason=reason))

        watchdog = held.enter_context(
            Watchdog(world, folder.path, recipe.parallel.timeout, record_failure)
        )
        try:
            world.on_each(partial(check_room, folder, recipe, world.rank))
            trainer = Trainer(prepared, folder, world, choices, state, stream, results)
            trainer.restore(checkpoint)
            return trainer.run(stopper, hooks, spawn)
        except Exception as error:
            explained = _explain(error, watchdog, world)
            if world.is_main or not folder.result.exists():
                record_failure(str(explained))
            if explained is error:
                raise
            raise explained from error


def _sound_start(
    prepared: ResolvedRun, folder: RunFolder, continue_from: Path | None, world: World
) -> Start | Result:
    """The ranks share the work of checking a checkpoint, and fall back until one is sound."""
    damaged: dict[Path, str] = {}
    while True:
        start = world.on_main(partial(find_start, prepared, folder, continue_from, damaged))
        if isinstance(start, Result) or start.checkpoint is None:
            return start
        try:
            world.on_each(partial(open_checkpoint(start.checkpoint).verify, world.rank, world.size))
        except CheckpointError as error:
            damaged[start.checkpoint] = str(error)
        else:
            return start


def _configure(train: Train, device: torch.device, held: ExitStack) -> None:
    if device.type == "cpu":
        held.enter_context(keeping_freed_memory(in_arena=train.kernels == "auto"))
    if device.type == "cuda":
        matmul = torch.backends.cuda.matmul
        matmul.allow_tf32 = train.tf32
        is_reduced = train.reduced_precision_reduction
        override(matmul, "allow_bf16_reduced_precision_reduction", is_reduced)


def _explain(error: Exception, watchdog: Watchdog, world: World) -> Exception:
    if is_out_of_memory(error):
        return TreadleError(_OUT_OF_MEMORY)
    lost = isinstance(error, torch.distributed.DistError) or "gloo" in str(error).lower()
    if world.size > 1 and lost:
        return TreadleError(f"{watchdog.explain_lost_connection()}. The same command resumes.")
    return error
