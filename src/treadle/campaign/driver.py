"""`campaign run`: asks the policy, starts the runs, and deletes what is no longer needed."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from treadle.campaign.benchmarks import require_same_benchmark
from treadle.campaign.grid.definition import Campaign, Race, read_definition
from treadle.campaign.grid.estimate import Cost, estimate
from treadle.campaign.grid.layout import CampaignPlan, lay_out
from treadle.campaign.grid.metric import TEST_LOSS, Metric
from treadle.campaign.grid.space import Point
from treadle.campaign.grid.stored_grid import StoredGrid
from treadle.campaign.report.summary import ranking_record
from treadle.campaign.supply import Supply, finish_deletions
from treadle.campaign.trials.folder import CampaignFolder, write_record
from treadle.campaign.trials.runner import Runner, job_limit, open_runner
from treadle.campaign.trials.trial import Checks, DataFacts, Trial
from treadle.console import note
from treadle.errors import InputError, RecipeError
from treadle.launch.slurm.options import SlurmOptions
from treadle.recipe.plugin_uses import with_versions
from treadle.sections.fields import stated_values


@dataclass(frozen=True)
class DryRun:
    layout: CampaignPlan
    jobs: int
    costs: Mapping[str, tuple[Cost, Cost]]
    """By policy, for a campaign that starts from nothing."""
    first_run: str
    reused_runs: int


def dry_run(campaign: Campaign, file: Path, out: Path | None, slurm: SlurmOptions | None) -> DryRun:
    """What the campaign would cost. It writes nothing and reads no data."""
    folder = CampaignFolder(out.absolute()) if out else None
    layout, grid = _lay_out(campaign, file, folder)
    jobs = job_limit(campaign, slurm)
    reused = len(grid.points.keys() & folder.receipted()) if folder else 0
    costs = {str(name): both for name, both in estimate(layout, jobs).items()}
    return DryRun(layout, jobs, costs, grid.name(_pilot(layout)), reused)


def run_campaign(campaign: Campaign, file: Path, out: Path, slurm: SlurmOptions | None) -> None:
    """Return when the policy wants nothing more, or only runs that have failed for good."""
    folder = CampaignFolder(out.absolute())
    if folder.requested() and folder.manifest.exists() and not folder.grid.exists():
        raise InputError(f"{out} holds a mixture search or a ladder. Choose an empty folder.")
    layout, grid = _lay_out(campaign, file, folder)
    _refuse_unused_race(layout.campaign, file)
    checks = Checks(slurm)
    _check_data(layout, grid, folder, checks)
    with open_runner(out, campaign, slurm, checks) as runner:
        folder.rankings.unlink(missing_ok=True)  # They may be those of another grid.
        grid.save(folder)
        runner.drive(_Driver(layout, grid, runner).supply, pilot=campaign.pilot is not False)


def _lay_out(
    campaign: Campaign, file: Path, folder: CampaignFolder | None
) -> tuple[CampaignPlan, StoredGrid]:
    if folder:
        campaign = campaign.in_edition(folder.edition(), campaign.base_recipe())
    # Until a run has a receipt, the user may still be mending the recipe.
    earlier = StoredGrid.load(folder) if folder and folder.receipted() else None
    if earlier and earlier.plugins:  # As on a resume, a plug-in that has changed is refused.
        recipe = with_versions(campaign.base_recipe(), earlier.plugins)
        campaign = campaign.model_copy(update={"recipe": stated_values(recipe)})
    layout = lay_out(campaign, file, earlier.warmup_length if earlier else None)
    grid = StoredGrid.of(layout, earlier)
    if folder and earlier:
        grid.require_same_recipe(earlier, folder)
        grid = grid.succeeding(earlier, folder)
    layout.warn()
    return layout, grid


def _refuse_unused_race(campaign: Campaign, file: Path) -> None:
    """A dry run uses `race` under every policy, and `--policy` may overrule a file that races."""
    if campaign.policy == "race" or campaign.race == Race() or campaign.edition == 1:
        return
    if read_definition(file, "campaign").get("policy") != "race":
        raise RecipeError(f"race has no effect: the policy is {campaign.policy}. Leave it out.")


def _check_data(
    layout: CampaignPlan, grid: StoredGrid, folder: CampaignFolder, checks: Checks
) -> None:
    space = layout.space
    longest = len(space.horizons) - 1
    recipes = [layout.recipe(Point(s, space.seeds[0], longest)) for s in range(len(space.settings))]
    facts = list(map(checks.facts, recipes))
    for one in facts:
        _check_measured(space.metric, one)
    for point, receipt in grid.ended(folder.read_receipts()):
        if receipt.identity["data"] != facts[point.setting].identity:
            raise InputError(
                f"The data has changed since {receipt.name} was trained, or the base model has, "
                f"so new runs would not compare with those in {folder.path}. Restore it, or "
                "choose another folder."
            )
        if receipt.status == "finished":
            benchmarks = facts[point.setting].benchmarks
            require_same_benchmark(folder, receipt.name, space.metric, benchmarks)
            folder.cost(receipt, space.metric)  # The folder keeps its grid unless this one ranks.


def _check_measured(metric: Metric, facts: DataFacts) -> None:
    if metric.name == TEST_LOSS:
        if not facts.has_test:
            raise RecipeError(f"The campaign ranks by {TEST_LOSS}: give the recipe a data.test.")
    elif not (metric.task or facts.validation):
        raise RecipeError(
            f"The campaign ranks by {metric.name}: give the recipe's data some validation."
        )
    elif metric.source and metric.source not in facts.validation:
        raise RecipeError(f"metric: the validation sources are {', '.join(facts.validation)}.")


def _pilot(layout: CampaignPlan) -> Point:
    space, wish = layout.space, layout.campaign.pilot
    middle = {key: values[(len(values) - 1) // 2] for key, values in space.grid.items()}
    settings = middle | (wish if isinstance(wish, dict) else {})
    return Point(space.settings.index(settings), space.seeds[0], 0)


class _Driver:
    def __init__(self, layout: CampaignPlan, grid: StoredGrid, runner: Runner) -> None:
        self._layout, self._grid, self._folder = layout, grid, runner.folder
        self._supply = Supply(layout, grid.name, runner)
        self._decided: list[int] | None = None
        finish_deletions(runner.folder)

    def supply(self) -> Iterator[Trial]:
        self._supply.take_in_receipts()
        progress = self._supply.progress
        decision = self._grid.policy.decide(self._layout.space, progress.losses)
        if decision.decided != self._decided:
            self._decided = decision.decided
            write_record(self._folder.rankings, {"rankings": ranking_record(progress)})
            ended = sum(point in progress.losses for point in decision.wanted)
            note(f"{ended} of the {len(decision.wanted)} runs asked for so far have ended.")
        self._supply.delete_expendable(decision, self._grid.former_winners)
        return self._supply.trials(decision, _pilot(self._layout))
