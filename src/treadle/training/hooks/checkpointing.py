"""Saving in the background while training goes on, and deleting what has expired."""

import math
import shutil
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import torch

from treadle.checkpoint.manifest import Manifest, Ranked
from treadle.checkpoint.reader import delete_checkpoint
from treadle.checkpoint.writer import Piece, pieces_of, write_checkpoint
from treadle.files import sync
from treadle.planning.cadence import Cadence
from treadle.planning.preflight import ResolvedRun
from treadle.run_folder import RunFolder
from treadle.training.hooks.base import Hook, StepReport
from treadle.training.hooks.health import DivergedError
from treadle.training.restore import trained_parts
from treadle.training.worker import Worker


class Checkpointer(Hook):
    """Goes last, so that a checkpoint never exists before its step's line of metrics."""

    def __init__(
        self,
        folder: RunFolder,
        prepared: ResolvedRun,
        cadence: Cadence,
        worker: Worker,
        listeners: Sequence[Hook],
        manifest: Manifest,
        keep_states: Callable[[], None],
    ) -> None:
        """`manifest` holds the run's own state, which is copied at each save."""
        self._folder, self._prepared, self._state = folder, prepared, manifest.state
        self._worker, self._listeners, self._manifest = worker, listeners, manifest
        self._cadence, self._keep_states = cadence, keep_states
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._saving: Future[int] | None = None
        self._saved_at = time.monotonic()
        self._is_written = False

    def agree(self, step: int, wants_to_stop: bool) -> bool:
        """Whether the run stops after this step. All ranks call it, before the step's hooks.

        Their clocks and threads differ, so the same exchange settles whether it is time to save,
        and whether the save under way has ended.
        """
        saving, interval = self._saving, self._prepared.recipe.checkpoint.interval
        is_writing = bool(saving and not saving.done())
        has_failed = bool(saving and not is_writing and saving.exception())
        is_overdue = interval is not None and time.monotonic() - self._saved_at >= interval
        by_rank = self._worker.world.gather_counts(
            [wants_to_stop or has_failed, is_writing, is_overdue]
        )
        stops, is_writing, is_overdue = map(any, zip(*by_rank, strict=True))
        self._is_written = not is_writing
        if is_overdue and not is_writing:
            self._cadence.overdue_step = step
        return stops

    def on_step(self, report: StepReport) -> None:
        is_best = self._is_among_best(report)
        if report.is_last or is_best or self._cadence.saves(report.step):
            # A benchmark's checkpoint is awaited, so that all ranks meet its hook together.
            self.save(in_background=not report.is_last and not self._cadence.scores(report.step))
        elif self._is_written:
            self.wait()

    def save(self, *, in_background: bool) -> None:
        self.wait()
        self._worker.finish_transfers()
        trained = trained_parts(self._worker, self._prepared.recipe)
        pieces = pieces_of(trained if self._manifest.base else self._worker.parts)
        floats = [piece.values for piece in pieces if piece.values.dtype == torch.float32]
        extremes = torch.nn.utils.get_total_norm(floats, math.inf)
        if self._worker.world.any(not extremes.isfinite()):
            raise DivergedError("the weights or the optimizer's moments overflowed")
        with self._worker.world.busy():
            copies = [replace(p, values=p.values.to("cpu", copy=in_background)) for p in pieces]
        self._keep_states()
        manifest = deepcopy(self._manifest)
        manifest.traits["context"] = self._prepared.context(self._state.step)
        self._saving = self._thread.submit(self._write, copies, manifest)
        self._is_written = False
        if not in_background:
            self.wait()

    def wait(self) -> None:
        """Finish the save that is under way, raise its error, and tell the hooks of it."""
        saving, self._saving = self._saving, None
        if saving is not None:
            step = saving.result()
            with self._worker.world.busy():
                for hook in self._listeners:
                    hook.on_checkpoint(step, self._folder.checkpoint(step))

    def close(self) -> None:
        """Lets a lone process finish its save. One among many could wait for ever."""
        self._thread.shutdown(wait=self._worker.world.size == 1)

    def _is_among_best(self, report: StepReport) -> bool:
        """Enters the step into the ranking."""
        loss = report.metrics.get(self._prepared.best_metric, math.nan)
        if math.isfinite(loss):
            ranked = sorted([*self._state.best, Ranked(loss, report.step)])
            self._state.best = ranked[: self._prepared.recipe.best_checkpoints]
        return Ranked(loss, report.step) in self._state.best

    def _write(self, pieces: list[Piece], manifest: Manifest) -> int:
        world, step = self._worker.world, manifest.state.step
        write_checkpoint(self._folder.checkpoint(step), pieces, manifest, self._add_files, world)
        if world.is_main:
            best = {at for _, at in manifest.state.best}
            with world.busy():
                for expired in self._cadence.expired(self._folder, best):
                    delete_checkpoint(self._folder.checkpoint(expired))
        self._saved_at = time.monotonic()
        return step

    def _add_files(self, scratch: Path) -> None:
        sync(self._folder.metrics)  # A checkpoint must not outlast the history before it.
        (scratch / "recipe.yaml").write_text(self._prepared.recipe.to_yaml(), encoding="utf-8")
        shutil.copytree(self._folder.tokenizer, scratch / "tokenizer")
