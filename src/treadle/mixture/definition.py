"""The search file."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from treadle.campaign.grid.definition import Execution, read_definition
from treadle.recipe.housekeeping import Task
from treadle.recipe.schema import Recipe
from treadle.recipe.validation import validate
from treadle.sections.fields import Count, LocalPath, NonNegative, Positive, Section

PredictorName = Literal["gp", "lightgbm", "ridge"]
TEXT_METRICS = ("loss", "bits_per_byte", "perplexity")
USUAL_MAX_EPOCHS = 4.0
FEWEST_RUNS = 5
"""A predictor is fitted to no fewer."""
_FIXED_BY_SEARCH = ("seed", "tokenizer", "data", "eval")
_FREE_DATA_KEYS = ("data.seq_len", "data.document_masking", "eval.every", "eval.max_rows")


def _text_keys(value: Any) -> Any:
    """A mapping with its keys as text: YAML reads the name in `1: 0.3` as a number."""
    return {str(key): item for key, item in value.items()} if isinstance(value, dict) else value


class Target(Section):
    """What the mixture should be good at: held-out text, or a benchmark. A bare path is text."""

    text: LocalPath | None = None
    """A file, folder or glob of held-out text. It stands for `task: loss=PATH`."""
    task: Task | None = None
    """A benchmark, as in `eval.tasks`."""
    verdict: LocalPath | None = None
    """Other examples of the same kind, for the verdict. Default: every other row or example is
    kept from the search for it."""
    metric: str | None = None
    """Default: the first that the task reports of `acc_norm`, `acc`, `exact_match`, `loss` and
    `nll`."""
    weight: Positive = 1.0
    """The target's part of the objective, relative to the others."""

    @model_validator(mode="before")
    @classmethod
    def _bare_path(cls, value: Any) -> Any:
        return {"text": value} if isinstance(value, str | os.PathLike) else value

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.text is None) == (self.task is None):
            raise ValueError("give either text or task")
        if self.text and self.metric not in (None, *TEXT_METRICS):
            raise ValueError(f"the metric of text is one of {', '.join(TEXT_METRICS)}")
        if self.task and (self.task.half or self.task.label):
            raise ValueError("the search sets a task's half and label; leave them out")
        return self


class Candidate(Section):
    """A mixture to try."""

    name: str = Field(pattern=r"^\w[\w.-]*$", max_length=64)
    """Names the proxy's run."""
    weights: Annotated[dict[str, NonNegative], BeforeValidator(_text_keys)]
    """Relative shares of the tokens, by source. A source that is left out has none."""

    @model_validator(mode="after")
    def _not_empty(self) -> Self:
        if not any(self.weights.values()):
            raise ValueError("at least one weight must be positive")
        return self


class Confirm(Section):
    """The runs that compare the chosen mixture with the uniform and the natural one."""

    seeds: list[Annotated[int, Field(ge=0, lt=2**63)]] = Field(default=[1, 2, 3], min_length=2)
    """Each mixture is trained once with each."""
    overrides: dict[str, Any] = {}
    """Dotted keys that change the proxy's recipe for these runs, such as `model.width`."""

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError("seeds must differ")
        for key in self.overrides:
            if key.partition(".")[0] in _FIXED_BY_SEARCH and key not in _FREE_DATA_KEYS:
                raise ValueError(f"overrides: the search decides {key}; leave it out")
        return self


class Search(Execution):
    """A search over the weights of a recipe's `data.sources`."""

    recipe: LocalPath | dict[str, Any]
    """The proxy's recipe: a file, or its keys. Its sources are the pool."""
    targets: Annotated[dict[str, Target], BeforeValidator(_text_keys)] = Field(min_length=1)
    """What the proxies are scored on, by name."""
    budget: Count
    """The tokens of the final run that the mixture is for."""
    max_epochs: Positive | None = USUAL_MAX_EPOCHS
    """The most passes over any source within `budget`; null for no cap."""
    rounds: list[Annotated[Count, Field(le=10_000)]] = Field([64, 32, 16], min_length=1)
    """Proxies in each round. One round is RegMix, and several are CLIMB."""
    candidates: list[Candidate] | LocalPath | None = None
    """The first round, instead of sampled mixtures and whatever size `rounds` gives it: a list,
    or a table with a column of names and then a column for each source."""
    predictor: PredictorName = "gp"
    """A Gaussian process, LightGBM or ridge regression, fitted to each target."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Decides which mixtures are drawn. The proxies train with the recipe's seed."""
    overlap_tokens: Count | None = 10**9
    """The most tokens of each source that are searched for the targets' text; null for all."""
    confirm: Confirm = Field(default_factory=Confirm)

    @model_validator(mode="after")
    def _enough_to_fit(self) -> Self:
        if self.candidates is None and self.rounds[0] < FEWEST_RUNS:
            raise ValueError(f"rounds: the first needs at least {FEWEST_RUNS} proxies")
        return self

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        file = Path(path)
        return cls.from_dict(read_definition(file, "search"), folder=file.parent, origin=str(file))

    @classmethod
    def from_dict(
        cls, values: Mapping[str, Any], *, folder: Path | None = None, origin: str = "search"
    ) -> Self:
        """Check nested values. Paths are relative to `folder`; errors start with `origin`."""
        search = validate(cls, values, folder=folder, origin=origin)
        if isinstance(search.recipe, str):
            return search
        recipe = Recipe.from_dict(search.recipe, folder=folder, origin=f"{origin}: recipe")
        stated = recipe.model_dump(mode="json", by_alias=True, exclude_unset=True)
        return search.model_copy(update={"recipe": stated})

    def proxy_recipe(self) -> Recipe:
        stated = self.recipe
        return Recipe.load(stated) if isinstance(stated, str) else Recipe.from_dict(stated)
