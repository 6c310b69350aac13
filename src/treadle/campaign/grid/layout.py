"""From a campaign file to the recipe of each run. It needs neither torch nor the data."""

import json
import math
import re
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

from treadle.campaign.grid.definition import BranchEvery, Campaign, Retention, plain_number
from treadle.campaign.grid.fairness import choose_metric, unfairness, with_same_held_out_text
from treadle.campaign.grid.forks import with_forks
from treadle.campaign.grid.sizes import group_by_size, training_flops
from treadle.campaign.grid.space import Cell, Point, Space, combinations, describe_settings
from treadle.campaign.trials.trial import carried, stored_gib, without_reports
from treadle.console import warn
from treadle.data.order.stages import Stages, nearest_steps
from treadle.errors import RecipeError
from treadle.files import json_sha256
from treadle.optim.timeline import Timeline
from treadle.planning.preflight import preflight
from treadle.planning.resolve import count_steps, resolve_offline, with_warmup
from treadle.recipe.migration import stored_identity
from treadle.recipe.overrides import apply_overrides, flatten
from treadle.recipe.schema import Recipe, is_under, keys_with
from treadle.recipe.training import LENGTH_KEYS
from treadle.recipe.unused import refuse_unreached
from treadle.sections.fields import stated_values
from treadle.sections.marks import Role

_PER_RUN_KEYS = ("seed", *(f"train.{key}" for key in LENGTH_KEYS))
_INCIDENTAL = keys_with(Role.HARDWARE, Role.HOUSEKEEPING)
_PLACE = re.compile(
    "|".join(rf"{re.escape(key).replace('NAME', '.+')}(\..+)?" for key in keys_with(Role.PLACE))
)

Length = tuple[str, float]
"""A unit and a value."""


@dataclass(frozen=True)
class CampaignPlan:
    campaign: Campaign
    space: Space
    recipes: list[Recipe]
    """By setting, resolved."""
    warmup_length: Length
    """The length whose default warm-up all horizons share."""

    def recipe(self, point: Point) -> Recipe:
        recipe = self.recipes[point.setting]
        cell = self.space.cell(point)
        branches = {cell.branch_step, *cell.forks.values()} - {0}
        return recipe.with_overrides(
            {
                "seed": point.seed,
                f"train.{self.space.unit}": self.space.horizons[point.horizon],
                "checkpoint.keep_at": sorted({*recipe.checkpoint.keep_at, *branches} - {0}),
            }
        )

    @property
    def retention(self) -> Retention:
        """A recipe that asks to keep checkpoints for good gets them."""
        sections = (recipe.checkpoint for recipe in self.recipes)
        asks = any(kept.keep_at or kept.keep_every or kept.keep_best for kept in sections)
        return "all" if asks else self.campaign.retention

    def warn(self) -> None:
        """Say where the campaign does something other than its user may expect."""
        notes = []
        if len(self.space.horizons) > 1:
            for recipe, cells in zip(self.recipes, self.space.cells, strict=True):
                if obstacle := _obstacle(recipe, cells[0].steps):
                    notes.append(
                        f"{obstacle}, so a continued run would not equal a fresh one. "
                        "Each horizon trains from scratch."
                    )
                elif not all(cell.branch_step for cell in cells[:-1]):
                    notes.append("A horizon ends before the first branch point; none continues it.")
                if len(cells[0].stages) < len(cells[-1].stages):
                    notes.append("A horizon ends before the last stage begins.")
                if recipe.quantize and recipe.quantize.start_step > cells[0].steps:
                    notes.append("A horizon ends before quantize.start_step, in float weights.")
        if reason := unfairness(self.space.metric, self.recipes, len(self.space.seeds)):
            notes.append(reason)  # Only a campaign of the first edition gets this far.
        if self.retention != self.campaign.retention:
            notes.append("The recipe keeps checkpoints for good, so the campaign deletes none.")
        for message in dict.fromkeys(notes):
            warn(message)


def lay_out(campaign: Campaign, file: Path, warmup_length: Length | None = None) -> CampaignPlan:
    """Every run of a campaign. Paths in the grid are relative to `file`."""
    base = without_reports(campaign.base_recipe())
    settings = combinations(campaign.grid)
    recipes = [resolve_offline(_with_settings(base, setting, file)) for setting in settings]
    if campaign.edition > 1:
        recipes = with_same_held_out_text(recipes)
    if campaign.horizons:
        unit, horizons = campaign.horizons.unit, campaign.horizons.values
    else:
        stated = recipes[0].train.model_dump(include=set(LENGTH_KEYS), exclude_none=True)
        [(unit, value)] = stated.items()
        horizons = [plain_number(value)]
    warmup_length = warmup_length or (unit, horizons[0])
    recipes = [_pin_warmup(recipe, warmup_length) for recipe in recipes]
    lengths = [(unit, horizon) for horizon in horizons]
    cells = [
        _cells(recipe, _identity(recipe, setting, base), lengths, campaign.branch_every)
        for recipe, setting in zip(recipes, settings, strict=True)
    ]
    if any(recipe.stages for recipe in recipes):
        before_stages = [
            _identity(recipe.with_overrides({"stages": []}), setting, base)
            for recipe, setting in zip(recipes, settings, strict=True)
        ]
        cells = with_forks(recipes, before_stages, cells)
    seeds, metric = campaign.seeds or [base.seed], choose_metric(campaign, recipes)
    if campaign.edition > 1 and (reason := unfairness(metric, recipes, len(seeds))):
        raise RecipeError(f"{file}: {reason}")
    sizes = group_by_size(recipes) if campaign.by_size else {}
    space = Space(campaign.grid, seeds, unit, horizons, cells, metric, sizes)
    _check_distinct(space, file)
    return CampaignPlan(campaign, space, recipes, warmup_length)


def shared_identity(recipe: Recipe) -> dict[str, Any]:
    """What decides a run's result, apart from its seed and its length."""
    keys = stored_identity(recipe).items()
    return {key: value for key, value in keys if value is not None and key not in _PER_RUN_KEYS}


def _with_settings(base: Recipe, settings: dict[str, Any], file: Path) -> Recipe:
    # Through JSON, so that a path counts as the file's and not as the command line's.
    values = json.loads(json.dumps(apply_overrides(stated_values(base), settings)))
    origin = f"{file}: with {describe_settings(settings)}"
    return Recipe.from_dict(values, folder=file.parent, origin=origin)


def _steps(recipe: Recipe, length: Length) -> int:
    unit, value = length
    recipe = recipe.with_overrides({f"train.{unit}": value})
    if (steps := count_steps(recipe)) is not None:
        return steps
    return preflight(recipe).steps  # Only the data can tell an epoch's length.


def _pin_warmup(recipe: Recipe, length: Length) -> Recipe:
    steps = _steps(recipe, length)
    return recipe if _obstacle(recipe, steps) else with_warmup(recipe, steps)


def _obstacle(recipe: Recipe, steps: int) -> str | None:
    """Why a longer run cannot continue this one."""
    if reason := Timeline(recipe, steps).why_length_matters():
        return reason
    if recipe.train.final_model == "best":
        return "train.final_model: best chooses among all of a run's steps"
    return None


def _identity(recipe: Recipe, settings: dict[str, Any], base: Recipe) -> str:
    """A setting's hash, with what the grid varies beyond a run's identity, such as a file."""
    usual = _places(base)
    moved = [key for key, place in _places(recipe).items() if place != usual.get(key)]
    others = {
        key: value
        for key, value in settings.items()
        if is_under(key, _INCIDENTAL) or any(is_under(place, [key]) for place in moved)
    }
    return json_sha256(shared_identity(recipe) | others)


def _places(recipe: Recipe) -> dict[str, Any]:
    """The keys for which a fingerprint stands: of the data, the tokenizer and the base model."""
    keys = flatten(recipe.to_dict())
    places = list(filter(_PLACE.fullmatch, keys))
    if recipe.model.is_local and recipe.defaults > 1:
        places.append("model.from")
    return {key: keys[key] for key in places}


def _cells(
    recipe: Recipe, identity: str, lengths: list[Length], every: BranchEvery | None
) -> list[Cell]:
    checkpoint_gib, model_gib = stored_gib(recipe)
    carried_steps, _ = carried(recipe)
    cells = []
    for steps in (_steps(recipe, length) for length in lengths):
        if steps <= carried_steps:
            raise RecipeError(
                f"model.carry.step: {recipe.model.from_} is at step {carried_steps}, so a horizon "
                f"of {steps} steps has nothing left. Give a greater length."
            )
        timeline = Timeline(recipe, steps)
        shared = 0 if _obstacle(recipe, steps) else timeline.last_step_independent_of_length()
        branch = _last_branch(recipe, timeline.stages, shared, every) if every else shared
        first, *later = timeline.stages.readings
        cells.append(
            Cell(
                identity=json_sha256([identity, steps]),
                steps=steps,
                tokens_per_step=first.tokens_per_step,
                shared_steps=shared,
                branch_step=branch if branch > carried_steps else 0,
                checkpoint_gib=checkpoint_gib,
                model_gib=model_gib,
                carried_steps=carried_steps,
                stages=[[reading.first_step, reading.tokens_per_step] for reading in later],
                parameters=recipe.model.shape().parameters,
                flops=training_flops(recipe, steps, carried_steps),
            )
        )
    refuse_unreached(recipe, cells[-1].steps)
    return cells


def _last_branch(recipe: Recipe, stages: Stages, limit: int, every: BranchEvery) -> int:
    """The last multiple of `every`, rounded to the nearest step, that is at most `limit`."""
    if every.steps:
        return limit - limit % every.steps
    per_parameter = Fraction(str(every.tokens_per_parameter or 0))
    period = Fraction(every.tokens or per_parameter * recipe.model.shape().parameters)
    halfway = Fraction(stages.tokens(limit) + stages.tokens(limit + 1), 2)
    return nearest_steps(stages.tokens, (math.ceil(halfway / period) - 1) * period)


def _check_distinct(space: Space, file: Path) -> None:
    seen: dict[str, Point] = {}
    for point in (point for point in space.points() if point.seed == space.seeds[0]):
        first = seen.setdefault(space.cell(point).identity, point)
        if first != point:
            raise RecipeError(
                f"{file}: ({space.describe(first)}) and ({space.describe(point)}) are the same "
                f"run of {space.cell(point).steps} steps. Remove one of them."
            )
