"""Between a plan and a runner: which trials can start, and which checkpoints can go."""

import os
from collections.abc import Callable, Container, Iterator
from functools import partial

from treadle.campaign.grid.layout import CampaignPlan
from treadle.campaign.grid.policies import Decision
from treadle.campaign.grid.progress import Progress
from treadle.campaign.grid.retention import expendable
from treadle.campaign.grid.space import Point
from treadle.campaign.trials.folder import Branch, CampaignFolder
from treadle.campaign.trials.runner import Runner
from treadle.campaign.trials.trial import Trial
from treadle.checkpoint.reader import delete_checkpoint
from treadle.files import remove_folder


def finish_deletions(folder: CampaignFolder) -> None:
    for name, steps in folder.read_deletions().items():
        for step in steps:  # A driver may have died between the log and the deed.
            path = folder.run(name).checkpoint(step)
            delete_checkpoint(path)
            if not os.path.lexists(path):
                remove_folder(path)  # Or in the middle of it.


class Supply:
    def __init__(self, layout: CampaignPlan, name: Callable[[Point], str], runner: Runner) -> None:
        self._layout, self._name = layout, name
        self._runner, self._folder = runner, runner.folder
        self._points = {name(point): point for point in layout.space.points()}
        self.progress = Progress(layout.space)

    def take_in_receipts(self) -> None:
        for name, point in self._points.items():
            if point not in self.progress.losses and (receipt := self._runner.receipts.get(name)):
                kept = {*self._folder.run(name).checkpoint_steps()} & {*receipt.checkpoint_steps}
                cost = self._folder.cost(receipt, self._layout.space.metric)
                self.progress.add(point, cost, receipt.tokens_trained, kept)

    def delete_expendable(self, decision: Decision, spared: Container[str] = ()) -> None:
        in_use = self._runner.parents_in_use()
        for point, step, reason in expendable(self.progress, decision, self._layout.retention):
            name = self._name(point)
            if Branch(name, step) not in in_use and name not in spared:
                log = partial(self._folder.log_deletion, self._runner.receipts[name], step, reason)
                delete_checkpoint(self._folder.run(name).checkpoint(step), announce=log)
                self.progress.checkpoints[point].remove(step)

    def trials(self, decision: Decision, first: Point | None = None) -> Iterator[Trial]:
        points = list(self.progress.startable(decision, first, self._has_failed))
        return (self._trial(p) for p in points if self._runner.can_start(self._name(p)))

    def _has_failed(self, point: Point) -> bool:
        return self._runner.has_given_up(self._name(point))

    def _trial(self, point: Point) -> Trial:
        parent = self.progress.parent(point)
        branch = Branch(self._name(parent[0]), parent[1]) if parent else None
        return Trial(self._name(point), self._layout.recipe(point), branch)
