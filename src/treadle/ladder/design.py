"""From a ladder file to its runs and its target: all that is known before anything trains."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from treadle.architecture.shape import Shape
from treadle.campaign.grid.definition import RATE_KEY, Campaign, plain_number
from treadle.campaign.grid.layout import CampaignPlan, lay_out
from treadle.campaign.grid.space import Point
from treadle.console import warn
from treadle.errors import RecipeError
from treadle.ladder.definition import WIDEST, Ladder
from treadle.ladder.family import Family
from treadle.planning.preflight import ResolvedRun, preflight
from treadle.planning.resolve import count_steps, resolve_offline
from treadle.recipe.plugin_uses import with_versions
from treadle.recipe.schema import Recipe
from treadle.recipe.validation import validate
from treadle.sections.fields import stated_values

_USUAL_RATIO = 20
"""Tokens per parameter, for a budget that the law has not yet divided."""
_WARMUP_PARTS = 10
_WARMUP_SLACK = 2
"""So that finished runs are reused, a warm-up may be this many times as long as a new one."""
_MOST_EPOCHS = 1.1


@dataclass(frozen=True)
class Size:
    """A member of the family, and how long it trains."""

    width: int
    parameters: int
    tokens: float
    flops_per_token: int

    @property
    def flops(self) -> float:
        return self.flops_per_token * float(self.tokens)


@dataclass(frozen=True)
class Rung:
    """One size, as a campaign over learning rates, seeds and horizons."""

    plan: CampaignPlan
    lr_factors: list[float]
    flops_per_token: int

    @cached_property
    def shape(self) -> Shape:
        return self.plan.recipes[0].model.shape()

    def name(self, point: Point) -> str:
        """It depends on that run alone, so a ladder with more runs finds it again."""
        space, factor = self.plan.space, self.lr_factors[point.setting]
        rate = f"-lr{factor:g}x" if factor != 1 else ""
        label = f"w{self.shape.width}-h{space.horizons[point.horizon]:g}{rate}"
        return f"{label}-{space.cell(point).identity[:8]}-s{point.seed}"

    @property
    def longest_tokens(self) -> int:
        return self.plan.space.cells[0][-1].tokens_after(0)

    @property
    def trained_tokens(self) -> int:
        """Of all its runs, less what each takes over from a shorter one."""
        space, tokens = self.plan.space, 0
        for cells in space.cells:
            starts = [0, *(cell.branch_step for cell in cells)]
            tokens += sum(cell.tokens_after(s) for cell, s in zip(cells, starts, strict=False))
        return tokens * len(space.seeds)


class Design:
    """Reads and checks the data, and lays out every run."""

    def __init__(self, ladder: Ladder, file: Path, warmup_horizon: float | None = None) -> None:
        """`warmup_horizon` is that of the runs which are already trained."""
        self.ladder = ladder
        recipe = ladder.base_recipe()
        _check_recipe(recipe)
        self.base: ResolvedRun = preflight(recipe)
        if not self.base.corpus.validation:
            raise RecipeError("A ladder fits val_loss: give the recipe's data some validation.")
        self.family = Family(
            with_versions(recipe, self.base.recipe.plugins), self.base.shape, ladder
        )
        self.target = self._target()
        """Where the law is to divide a budget, this is only a guess."""
        self.horizons = ladder.horizons or self._horizons()
        if warmup_horizon is None or warmup_horizon > _WARMUP_SLACK * self.horizons[0]:
            warmup_horizon = self.horizons[0]
        self.warmup_horizon = warmup_horizon
        """The length whose warm-up all of a rung's runs share."""
        self.rungs = [self._rung(width, file) for width in ladder.widths or self._widths()]
        self.target_recipe(self.target, 1)  # Refuses now what it would refuse at the end.
        top = self.rungs[-1]
        if top.flops_per_token * top.longest_tokens >= self.target.flops:
            raise RecipeError(
                f"The rung of width {top.shape.width} would cost as much as the target itself, "
                f"{self.target.flops:.2g} FLOPs. Give a larger `target`, or smaller rungs."
            )

    @property
    def flops(self) -> float:
        """Of the whole ladder."""
        return float(sum(rung.flops_per_token * rung.trained_tokens for rung in self.rungs))

    def uses_of_budget(self) -> list[Size]:
        """The models that the target's FLOPs train for about as long as the horizons go."""
        flops, family = self.ladder.target.flops or self.target.flops, self.family
        first, last = (self._width_for(flops, self.horizons[end]) for end in (-1, 0))
        widths = (width for width in family.widths if first <= width <= last)
        return [self._size(width, flops // family.flops_per_token(width)) for width in widths]

    def target_recipe(self, target: Size, lr_factor: float) -> Recipe:
        """It names its edition and its rate, on which the forecast rests."""
        recipe = self.family.recipe(target.width, lr_factor)
        changes = {"defaults": recipe.defaults, "train.tokens": max(round(target.tokens), 1)}
        recipe = recipe.with_overrides(changes)
        return recipe.with_overrides({"optimizer.lr": resolve_offline(recipe).optimizer.lr})

    def cautions(self, target: Size) -> list[str]:
        corpus = self.base.corpus
        epochs, source = max(
            (share * target.tokens / max(corpus.tokens[name], 1), name)
            for name, share in corpus.weights.items()
        )
        if epochs <= _MOST_EPOCHS:
            return []
        return [
            f"The target reads '{source}' {epochs:,.1f} times. The law takes every token for a "
            "new one, so the loss is likely to be higher than its forecast."
        ]

    def warn(self) -> None:
        """Say, before anything trains, what will cost more or mean less than it seems to."""
        self.rungs[0].plan.warn()
        for caution in self.cautions(self.target):
            warn(caution)

    def _size(self, width: int, tokens: float) -> Size:
        family = self.family
        return Size(width, family.parameters(width), tokens, family.flops_per_token(width))

    def _width_for(self, flops: float, tokens_per_parameter: float) -> int:
        return self.family.nearest(lambda width: self._flops(width, tokens_per_parameter), flops)

    def _flops(self, width: int, tokens_per_parameter: float) -> float:
        return self._size(width, tokens_per_parameter * self.family.parameters(width)).flops

    def _target(self) -> Size:
        wish, family, base = self.ladder.target, self.family, self.base
        if wish.parameters:
            width = family.nearest(family.parameters, wish.parameters)
        elif wish.width or not wish.flops:
            width = wish.width or base.shape.width
        elif wish.tokens:
            width = family.nearest(family.flops_per_token, wish.flops / wish.tokens)
        else:
            width = self._width_for(wish.flops, wish.tokens_per_parameter or _USUAL_RATIO)
        if width == family.widths[-1] and not wish.width:
            raise RecipeError(f"target: it would take a width of {WIDEST:,} or more.")
        if wish.flops:
            return self._size(width, wish.flops // family.flops_per_token(width))
        own_tokens = base.timeline.stages.tokens(base.steps)
        ratio = wish.tokens_per_parameter or base.recipe.train.tokens_per_parameter
        ratio = ratio or own_tokens / base.shape.parameters
        return self._size(width, wish.tokens or ratio * family.parameters(width))

    def _horizons(self) -> list[float]:
        if self.ladder.target.is_open:
            return [plain_number(_USUAL_RATIO * part) for part in (0.25, 0.5, 1, 2)]
        ratio = max(self.target.tokens, 1) / self.target.parameters
        return [plain_number(float(f"{ratio * part:.3g}")) for part in (0.25, 0.5, 1)]

    def _widths(self) -> list[int]:
        family, ladder = self.family, self.ladder
        most = self.target.flops / ladder.reach
        count = bisect_right(family.widths, most, key=lambda w: self._flops(w, self.horizons[-1]))
        if count < ladder.rungs:
            raise RecipeError(
                f"The target, of {self.target.flops:.2g} FLOPs, leaves no room for {ladder.rungs} "
                f"sizes at 1/{ladder.reach:g} of its cost. Give a larger `target`, or lower "
                "`reach` or `rungs`."
            )
        places = [count - 1]
        for still_to_come in reversed(range(ladder.rungs - 1)):
            half = family.parameters(family.widths[places[-1]]) / 2
            place = family.widths.index(family.nearest(family.parameters, half))
            places.append(max(min(place, places[-1] - 1), still_to_come))
        return [family.widths[place] for place in reversed(places)]

    def _rung(self, width: int, file: Path) -> Rung:
        factors = self.ladder.lr_factors
        recipe = self.family.recipe(width, factors[0] if len(factors) == 1 else 1)
        # The recipe's layout over devices suits its own size, and decides no result.
        changes: dict[str, Any] = {"parallel": {}, "train.micro_batch_size": "auto"}
        lengths = (recipe.with_overrides({"train.tokens_per_parameter": h}) for h in self.horizons)
        counts = [count_steps(resolve_offline(length)) for length in lengths]
        if all(counts) and len(set(counts)) < len(counts):
            raise RecipeError(
                f"At width {width}, the horizons are too short to differ, with {counts} steps. "
                "Give the target more tokens per parameter, longer `horizons` or a smaller batch."
            )
        if warmup := recipe.schedule.warmup_steps:
            shortest = recipe.with_overrides({"train.tokens_per_parameter": self.warmup_horizon})
            steps = count_steps(resolve_offline(shortest)) or 0
            changes["schedule.warmup_steps"] = min(warmup, math.ceil(steps / _WARMUP_PARTS))
        values = {
            "recipe": stated_values(recipe.with_overrides(changes)),
            "seeds": self.ladder.seeds,
            "horizons": {"tokens_per_parameter": self.horizons},
        }
        if len(factors) > 1:
            resolved = (resolve_offline(self.family.recipe(width, factor)) for factor in factors)
            values["grid"] = {RATE_KEY: [one.optimizer.lr for one in resolved]}
        campaign = validate(Campaign, values, folder=None, origin=f"{file}: at width {width}")
        try:
            plan = lay_out(campaign, file, ("tokens_per_parameter", self.warmup_horizon))
        except RecipeError as error:
            raise RecipeError(f"At width {width}: {error}") from error
        return Rung(plan, factors, self.family.flops_per_token(width))


def _check_recipe(recipe: Recipe) -> None:
    if recipe.model.from_:
        raise RecipeError(
            "A ladder trains each size from scratch, so its recipe has no model.from."
        )
    if recipe.objective.scale_of_val_loss is not None:
        raise RecipeError(f"A ladder fits the loss per token, not that of {recipe.objective.name}.")
    if recipe.optimizer.lr == 0:
        raise RecipeError("A ladder needs an optimizer.lr above 0.")
    if recipe.schedule.steps:
        raise RecipeError("schedule.steps fits one length, and a ladder has many. Leave it out.")
    if recipe.quantize and recipe.quantize.start_step:
        raise RecipeError(
            "quantize.start_step fits one length, and a ladder has many. Leave it out."
        )
    if any(stage.from_step for stage in recipe.stages):
        raise RecipeError("stages: from_step fits one length, and a ladder has many. Use `from`.")
