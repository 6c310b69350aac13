"""On which steps a run logs, validates, scores and saves, and which checkpoints it keeps."""

from collections.abc import Container
from pathlib import Path

from treadle.checkpoint.reader import open_checkpoint
from treadle.errors import CheckpointError
from treadle.planning.preflight import ResolvedRun
from treadle.run_folder import RunFolder


class Cadence:
    def __init__(self, prepared: ResolvedRun) -> None:
        recipe = prepared.recipe
        self._recipe, self._steps = recipe, prepared.steps
        self._has_validation = bool(prepared.corpus.validation)
        self.overdue_step = 0
        """The last step at which the ranks agreed that the clock asks for a checkpoint."""
        self._pinned = set(recipe.checkpoint.keep_at)
        starts = [reading.first_step for reading in prepared.timeline.stages.readings[1:]]
        self._stage_edges = {*starts, *(start - 1 for start in starts)}
        if recipe.has_late_phase:  # From here the run can be extended.
            self._pinned.add(prepared.timeline.last_step_independent_of_length())

    def end_at(self, step: int) -> None:
        """The run finishes before its time."""
        self._steps = step

    def meets(self, step: int) -> bool:
        """Whether all ranks wait for each other after this step. They also do where they stop.

        Independent workers do when an exchange ends, and for a checkpoint of just that step.
        """
        return step == self._steps or self._is_due(step, every=1) or self._is_pinned(step)

    def involves_others(self, step: int) -> bool:
        """Whether workers meet or send in this step. Under NCCL, even sending may have to wait."""
        diloco = self._recipe.diloco
        return self.meets(step) or (diloco is not None and step % diloco.turn == 0)

    def _is_due(self, step: int, every: int) -> bool:
        """On every n-th step. Independent workers put it off to their next exchange."""
        exchange = self._recipe.exchange
        if exchange is None:
            return step % every == 0
        ended, asked_at = exchange.exchanges_by, step - step % every
        return asked_at > 0 and ended(asked_at - 1) == ended(step - 1) < ended(step)

    def validates(self, step: int) -> bool:
        due = step == self._steps or self._is_due(step, self._recipe.eval.every)
        return due and self._has_validation

    def scores(self, step: int) -> bool:
        """Whether the benchmarks are run on this step's checkpoint."""
        settings = self._recipe.eval
        due = step == self._steps or self._is_due(step, settings.tasks_every or settings.every)
        return due and bool(settings.tasks)

    def saves(self, step: int) -> bool:
        periodic = self._is_due(step, self._recipe.checkpoint.every) or step == self.overdue_step
        return periodic or self._is_pinned(step) or self.scores(step)

    def logs(self, step: int) -> bool:
        # No line's speed is a mean over two stages.
        due = step % self._recipe.logging.every == 0 or step in self._stage_edges
        return due or self.validates(step) or self.scores(step)

    def expired(self, folder: RunFolder, best_steps: Container[int]) -> list[int]:
        """The checkpoints that may go."""
        steps = folder.checkpoint_steps()
        kept = {*steps[-self._recipe.checkpoint.keep :], *filter(self._is_pinned, steps)}
        if self._recipe.train.final_model == "best":
            # A run that goes on from a checkpoint needs the step that was the best there.
            kept |= {best for step in kept for best in _best_at(folder.checkpoint(step))}
        return [
            step
            for step in steps
            if step not in kept
            and step not in best_steps
            and (not self.scores(step) or folder.scores(step).exists())
        ]

    def _is_pinned(self, step: int) -> bool:
        every = self._recipe.checkpoint.keep_every
        return step in self._pinned or (every is not None and step % every == 0)


def _best_at(checkpoint: Path) -> list[int]:
    try:
        return [step for _, step in open_checkpoint(checkpoint).manifest.state.best[:1]]
    except CheckpointError:
        return []
