"""What a finished ladder has found: the law, the target's recipe, and its forecast."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from treadle.campaign.grid.progress import Progress
from treadle.campaign.grid.ranking import Standing, leader, rank
from treadle.console import short_count
from treadle.errors import InputError, TreadleError
from treadle.ladder.design import Design, Rung, Size
from treadle.ladder.forecast import Forecaster
from treadle.ladder.law import Runs
from treadle.ladder.tuning import BestRate, best_rate, factor_for
from treadle.planning.resolve import count_steps, resolve_offline
from treadle.recipe.yaml_files import dump_yaml
from treadle.sections.fields import stated_values

RUN_COLUMNS = ("width", "layers", "batch_size", "lr", "parameters", "tokens", "flops", "loss")


@dataclass(frozen=True)
class Result:
    """One rung at one horizon."""

    rung: Rung
    horizon: int
    ranking: list[Standing]

    @property
    def best(self) -> Standing | None:
        return leader(self.ranking)

    @property
    def tokens(self) -> int:
        return self.rung.plan.space.cells[0][self.horizon].tokens_after(0)

    @property
    def flops(self) -> float:
        return float(self.tokens * self.rung.flops_per_token)

    def row(self, setting: int, loss: float) -> list[Any]:
        """Under RUN_COLUMNS."""
        recipe, shape = self.rung.plan.recipes[setting], self.rung.shape
        settings = [shape.width, shape.layers, recipe.train.batch_size, recipe.optimizer.lr]
        return [*settings, shape.parameters, self.tokens, self.flops, loss]


class Outcome:
    def __init__(self, design: Design, progress: Sequence[Progress]) -> None:
        self.design = design
        self.results = [
            Result(rung, horizon, rank(own.space, own.losses, horizon))
            for rung, own in zip(design.rungs, progress, strict=True)
            for horizon in range(len(design.horizons))
        ]
        runs = [
            (result.rung.shape.parameters, result.tokens, loss)
            for result in self.results
            if result.best
            for loss in result.best.losses.values()
        ]
        try:
            self.forecaster = Forecaster(Runs.of(runs), design.ladder.tolerance)
            self.target = self._best_use() if design.ladder.target.is_open else design.target
            self.rates = self._rates()
            factors = design.ladder.lr_factors
            self.lr_factor = factor_for(self.target.parameters, self.rates, factors)
            self.recipe = design.target_recipe(self.target, self.lr_factor)
            self.resolved = resolve_offline(self.recipe)
            self.steps = count_steps(self.resolved)
            self.forecast = self.forecaster.forecast(self.target.parameters, self.target.tokens)
        except InputError as error:
            if not self._diverged():
                raise
            raise TreadleError(f"{self._diverged()} {error} Try lower lr_factors.") from error

    @property
    def reach(self) -> float:
        """The target's FLOPs over those of the largest run."""
        return self.target.flops / max(result.flops for result in self.results if result.best)

    def rows(self) -> list[list[Any]]:
        """Each rung and horizon at its best rate, with the mean over seeds."""
        return [one.row(one.best.setting, one.best.mean) for one in self.results if one.best]

    def shown_rows(self) -> list[list[Any]]:
        return [[*row, f"{flops:.2e}", loss] for *row, flops, loss in self.rows()]

    def cautions(self) -> list[str]:
        found = [*self.forecaster.cautions(), *filter(None, [self._diverged()])]
        factors, horizons = self.design.ladder.lr_factors, self.design.horizons
        if len(factors) > 1 and {self.lr_factor, self.rates[-1].factor} & {factors[0], factors[-1]}:
            found.append("The best learning rate may lie outside lr_factors. Add one beyond them.")
        ratio = self.target.tokens / self.target.parameters
        if self.design.ladder.target.is_open and not self._has_best_use_inside():
            found.append(
                f"The budget's best use may lie outside the horizons, {horizons[0]:g} to "
                f"{horizons[-1]:g} tokens per parameter. The target has {ratio:.3g}."
            )
        return [*found, *self.design.cautions(self.target)]

    def sentences(self) -> list[str]:
        shape, target = self.resolved.model.shape(), self.target
        return [
            *self.forecaster.sentences(),
            f"Target: width {shape.width}, {shape.layers} layers, {short_count(target.parameters)} "
            f"parameters and {short_count(target.tokens)} tokens, at a batch of "
            f"{self.resolved.train.batch_size} and a learning rate of "
            f"{self.resolved.optimizer.lr:.3g}. That is {target.flops:.3g} FLOPs, "
            f"{self.reach:,.1f} times the largest run's.",
            f"Forecast of its val_loss: {self.forecast}.",
        ]

    def target_yaml(self) -> str:
        comments = "".join(f"# {line}\n" for line in (*self.sentences(), *self.cautions()))
        return comments + dump_yaml(stated_values(self.recipe))

    def summary(self) -> dict[str, Any]:
        resolved = self.resolved
        return self.forecaster.to_dict() | {
            "forecast": asdict(self.forecast),
            "target": {
                "width": resolved.model.width,
                "layers": resolved.model.layers,
                "batch_size": resolved.train.batch_size,
                "lr": resolved.optimizer.lr,
                "lr_factor": self.lr_factor,
                "steps": self.steps,
                "flops": self.target.flops,
                "reach": self.reach,
            },
            "rungs": [dict(zip(RUN_COLUMNS, row, strict=True)) for row in self.rows()],
            "flops": self.design.flops,
            "cautions": self.cautions(),
        }

    def _diverged(self) -> str | None:
        lost = [result for result in self.results if result.best is None]
        if not lost:
            return None
        return (
            f"{len(lost)} of the {len(self.results)} sizes and lengths diverged, up to width "
            f"{lost[-1].rung.shape.width}, and are not in the fit. The target may diverge too."
        )

    def _loss(self, size: Size) -> float:
        return float(self.forecaster.law.loss(size.parameters, size.tokens))

    def _best_use(self) -> Size:
        return min(self.design.uses_of_budget(), key=self._loss)

    def _has_best_use_inside(self) -> bool:
        return self.target in self.design.uses_of_budget()[1:-1]

    def _rates(self) -> list[BestRate]:
        """Of each rung, at the finished horizon that is most like the target's."""
        ratio, factors = self.target.tokens / self.target.parameters, self.design.ladder.lr_factors
        rates = []
        for rung in self.design.rungs:
            own = [result for result in self.results if result.rung is rung and result.best]
            own.sort(key=lambda one: abs(math.log(self.design.horizons[one.horizon] / ratio)))
            rates += [best_rate(rung.shape.parameters, factors, one.ranking) for one in own[:1]]
        return list(filter(None, rates))
