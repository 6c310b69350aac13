"""What a campaign ranks its runs by. Policies see it as a cost, of which less is better."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from treadle.errors import InputError, RecipeError
from treadle.recipe.objective import HELD_OUT_METRICS
from treadle.reports.scores import SCORE_PREFIX, is_score, read_scores
from treadle.run_folder import Result, RunFolder

VAL_LOSS, BITS_PER_BYTE, TEST_LOSS = "val_loss", "val_bits_per_byte", "test_loss"
OF_OBJECTIVES = [name for names in HELD_OUT_METRICS.values() for name in names]
_LESS_IS_BETTER = re.compile(
    r"(\w+_)?(loss|nll|perplexity|bits_per_byte|brier_score|ter|divergence)(,.*)?"
)
_MORE_IS_BETTER = re.compile(
    r"(\w+_)?(acc|accuracy|margin|reward|exact_match|contains|f1|mcc|bleu|chrf)([_,].*)?"
)


@dataclass(frozen=True)
class Metric:
    name: str = VAL_LOSS
    """As `metrics.jsonl` or `result.json` has it."""
    maximize: bool = False

    @classmethod
    def named(cls, name: str, maximize: bool | None) -> Self:
        usual = rf"{VAL_LOSS}(/.+)?|{BITS_PER_BYTE}|{TEST_LOSS}|eval/.+/.+"
        if not (re.fullmatch(usual, name) or name in OF_OBJECTIVES):
            raise RecipeError(
                f"metric: choose {VAL_LOSS}, {BITS_PER_BYTE}, {TEST_LOSS}, {VAL_LOSS}/SOURCE or "
                f"{SCORE_PREFIX}TASK/SCORE, not '{name}'. Some objectives add their own: "
                f"{', '.join(OF_OBJECTIVES)}."
            )
        if maximize is None:
            kind = cls(name).kind
            maximize = not _LESS_IS_BETTER.fullmatch(kind)
            if maximize and not _MORE_IS_BETTER.fullmatch(kind):
                raise RecipeError(f"metric: is more {kind} better? Say so with `maximize`.")
        return cls(name, maximize)

    @property
    def task(self) -> str | None:
        """The label of the benchmark that it comes from."""
        is_benchmark = self.name.startswith(SCORE_PREFIX)
        return self.name.removeprefix(SCORE_PREFIX).rpartition("/")[0] if is_benchmark else None

    def label_among(self, labels: Iterable[str]) -> str | None:
        """The one that stands for its benchmark, or for that benchmark's group."""
        own = (label for label in labels if self.task and f"{self.task}/".startswith(f"{label}/"))
        return max(own, key=len, default=None)

    @property
    def source(self) -> str | None:
        """The one validation source that it covers."""
        return None if self.task else self.name.partition("/")[2] or None

    @property
    def kind(self) -> str:
        """The name, without its task or source."""
        return self.name.rpartition("/")[2] if self.task else self.name.partition("/")[0]

    @property
    def is_per_token(self) -> bool:
        return self.kind in (VAL_LOSS, TEST_LOSS, "loss")

    def cost(self, value: float | None) -> float:
        """A value as a cost, lower being better. Infinite if it is missing or not finite."""
        return self.value(value) if value is not None and math.isfinite(value) else math.inf

    def value(self, cost: float) -> float:
        return 0.0 - cost if self.maximize and math.isfinite(cost) else cost

    def cost_of(self, run: RunFolder, result: Result) -> float:
        """The cost of a run's final model."""
        if result.status != "finished":
            return math.inf
        if self.task:
            return self.cost(self._score(run, result.model_step or result.steps))
        if self.source:
            return self.cost(result.val_losses.get(self.source))
        if self.name in OF_OBJECTIVES:
            return self.cost(result.val_metrics.get(self.name))
        return self.cost(getattr(result, self.name))

    def _score(self, run: RunFolder, step: int) -> float | None:
        if not run.scores(step).exists():
            raise InputError(
                f"{run.path} has no scores of step {step} to rank it by. Run "
                f"`treadle eval {run.path} --record={step}`, and then this command again."
            )
        scores: dict[str, float | None] = read_scores(run, step)
        if self.name not in scores:
            raise InputError(
                f"metric: {run.path} has no {self.name}. Choose one of "
                f"{', '.join(filter(is_score, scores))}; the finished runs will be reused."
            )
        return scores[self.name]
