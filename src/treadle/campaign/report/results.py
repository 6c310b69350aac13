"""What a campaign's folder holds, read for its report."""

import statistics
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from treadle.campaign.grid.metric import VAL_LOSS, Metric
from treadle.campaign.grid.policies import Policy
from treadle.campaign.grid.progress import Progress
from treadle.campaign.grid.ranking import Rankings, rank_all
from treadle.campaign.grid.sizes import training_flops
from treadle.campaign.grid.space import Point
from treadle.campaign.grid.stored_grid import StoredGrid
from treadle.campaign.report.summary import Summary, summarise
from treadle.campaign.trials.folder import CampaignFolder, Receipt
from treadle.errors import InputError
from treadle.recipe.schema import Recipe
from treadle.run_folder import RunFolder

_TOKENIZER = "tokenizer/tokenizer.json"


@dataclass(frozen=True)
class Results:
    folder: CampaignFolder
    grid: StoredGrid
    receipts: dict[str, Receipt]
    progress: Progress
    rankings: Rankings
    summary: Summary

    @classmethod
    def load(cls, folder: CampaignFolder) -> Self:
        grid = StoredGrid.load(folder)
        if grid is None:
            raise InputError(
                f"{folder.path} has no grid. A search or ladder writes its own report.html."
            )
        receipts = folder.read_receipts()
        grid = _with_costs(grid, folder, receipts)
        progress = grid.progress(folder, receipts)
        summary = summarise(progress, grid.policy)
        return cls(folder, grid, receipts, progress, rank_all(grid.space, progress.losses), summary)

    def run(self, point: Point) -> RunFolder:
        return self.folder.run(self.grid.name(point))

    @property
    def tokenizers(self) -> set[str]:
        files = (receipt.files for _, receipt in self.grid.ended(self.receipts))
        return {one[_TOKENIZER]["sha256"] for one in files if _TOKENIZER in one}

    def by(self, metric: Metric) -> tuple[Progress, Policy]:
        grid = replace(self.grid, space=replace(self.grid.space, metric=metric))
        return grid.progress(self.folder, self.receipts), grid.policy

    @cached_property
    def source_columns(self) -> list[str]:
        """`val_loss/SOURCE` for each validation source, unless that would repeat the metric."""
        metric = self.grid.space.metric.name
        names = dict.fromkeys(name for losses in self._source_losses.values() for name in losses)
        return [] if len(names) == 1 and metric == VAL_LOSS else [n for n in names if n != metric]

    def source_losses(self, points: Iterable[Point]) -> list[float | None]:
        """For each of `source_columns`, the mean over these runs, or None if one lacks it."""
        runs = [self._source_losses.get(point, {}) for point in points]
        return [
            statistics.fmean(run[name] for run in runs)
            if all(name in run for run in runs)
            else None
            for name in self.source_columns
        ]

    @cached_property
    def _source_losses(self) -> dict[Point, dict[str, float]]:
        return {
            point: {
                f"{VAL_LOSS}/{name}": loss
                for name, loss in result.val_losses.items()
                if loss is not None  # As JSON stores one that is not finite.
            }
            for point, receipt in self.grid.ended(self.receipts)
            if receipt.status == "finished" and (result := self.run(point).read_result())
        }


def _with_costs(
    grid: StoredGrid, folder: CampaignFolder, receipts: Mapping[str, Receipt]
) -> StoredGrid:
    """A grid of the first edition records no parameters and FLOPs; its runs' recipes tell them."""
    cells = [list(row) for row in grid.space.cells]
    for (setting, _, horizon), receipt in grid.ended(receipts):
        if (cell := cells[setting][horizon]).flops is None:
            with suppress(InputError):  # The run may have been deleted.
                recipe = Recipe.load(folder.run(receipt.name).recipe)
                cells[setting][horizon] = replace(
                    cell,
                    parameters=recipe.model.shape().parameters,
                    flops=training_flops(recipe, cell.steps, cell.carried_steps),
                )
    return replace(grid, space=replace(grid.space, cells=cells))
