"""Everything about a search that is known, and checked, before a proxy trains."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from treadle.campaign.grid.fairness import why_seeds_agree
from treadle.campaign.trials.trial import carried, without_reports
from treadle.console import note, short_count, warn
from treadle.data.preparing.text_sources import kind_of
from treadle.data.rows import Ids
from treadle.data.tokens.token_source import TokenSource
from treadle.errors import InputError, RecipeError
from treadle.evals.tasks import LOSS, LossTask, open_task
from treadle.files import json_sha256
from treadle.mixture.definition import FEWEST_RUNS, Candidate, Search
from treadle.mixture.overlap import Overlap, measure_overlap, passage_length
from treadle.mixture.predictors import require_predictor
from treadle.mixture.proposals import sample_mixtures
from treadle.mixture.tables import read_mixtures
from treadle.mixture.targets import target_task, task_tokens
from treadle.mixture.verdict import CHOSEN
from treadle.mixture.weights import Array, limit_shares, normalise, token_limits
from treadle.planning.preflight import ResolvedRun, preflight
from treadle.recipe.data import SourceSpec
from treadle.recipe.housekeeping import Task
from treadle.recipe.migration import stored_identity
from treadle.recipe.plugin_uses import with_versions
from treadle.recipe.schema import Recipe
from treadle.recipe.unused import refuse_unreached
from treadle.recipe.validation import validate
from treadle.sections.fields import stated_values
from treadle.sections.marks import deciding_keys

_NOTABLE_OVERLAP = 0.1
_NEVER = 2**62


@dataclass(frozen=True)
class Setup:
    search: Search
    proxy: Recipe
    """Scored on the targets' parts for the search. Its sources have no weights yet."""
    judge: Recipe
    """The same for the confirming runs, which are scored on the parts for the verdict."""
    proxy_tokens: int
    judge_tokens: int
    sources: dict[str, TokenSource]
    limits: dict[str, int]
    """The most tokens that each source may give to the final run."""
    target_tokens: dict[str, list[Ids]]
    passage_tokens: int
    proxy_base: dict[str, str]
    judge_base: dict[str, str]
    """The base models' parts in the two recipes' hashes."""

    @property
    def sizes(self) -> dict[str, int]:
        return {name: source.token_count for name, source in self.sources.items()}

    @property
    def natural(self) -> Array:
        return normalise(np.array(list(self.sizes.values()), dtype=np.float64))

    @property
    def caps(self) -> Array:
        return limit_shares(self.limits, self.search.budget)

    def named(self, mixture: Array) -> dict[str, float]:
        return dict(zip(self.sources, mixture.tolist(), strict=True))

    def confirmed(self, chosen: dict[str, float]) -> dict[str, dict[str, float]]:
        """The mixtures that the verdict compares."""
        uniform = dict.fromkeys(self.sources, 1 / len(self.sources))
        return {CHOSEN: chosen, "natural": self.named(self.natural), "uniform": uniform}

    def vector(self, weights: dict[str, float]) -> Array:
        return normalise(np.array([weights.get(name, 0.0) for name in self.sources]))

    def identity(self) -> dict[str, str]:
        """What must stay as it is for the proxies' scores to be comparable."""
        digest = hashlib.sha256()
        for ids in (ids for rows in self.target_tokens.values() for ids in rows):
            digest.update(ids.tobytes())
        tasks = [
            task.model_dump(include=set(deciding_keys(task)) - {"path"})
            for task in self.proxy.eval.tasks
        ]
        plugins = self.proxy.plugins
        return ({"version of a plug-in": json_sha256(plugins)} if plugins else {}) | {
            "recipe": json_sha256(stored_identity(self.proxy) | self.proxy_base),
            "pool": json_sha256({name: one.fingerprint for name, one in self.sources.items()}),
            "set of targets": json_sha256([tasks, digest.hexdigest()]),
        }

    def first_round(self) -> dict[str, dict[str, float]]:
        """Shares by candidate and then source."""
        if self.search.candidates is None:
            rng = np.random.default_rng([self.search.seed, 1])
            return self.number(1, sample_mixtures(self.natural, self.search.rounds[0], rng))
        given = read_candidates(self.search.candidates, list(self.sources))
        return {one.name: self.named(self.vector(one.weights)) for one in given}

    def number(self, round_number: int, mixtures: Array) -> dict[str, dict[str, float]]:
        return {
            f"round{round_number}-{place:0{len(str(len(mixtures)))}}": self.named(mixture)
            for place, mixture in enumerate(mixtures, 1)
        }

    def measure_overlap(self) -> Overlap:
        overlap = measure_overlap(
            self.target_tokens, self.sources, self.passage_tokens, self.search.overlap_tokens
        )
        left = "The search will"
        if self.proxy.data.withhold:
            left = "Proxies skip exact copies of its documents, but any other copy will"
        for target, share in overlap.found_anywhere.items():
            if share >= _NOTABLE_OVERLAP:
                source = max(self.sources, key=lambda name: overlap.found[target][name])
                warn(
                    f"{share:.0%} of the target '{target}' is also in the pool, most of all in "
                    f"'{source}'. {left} reward memorising it. Remove it from the pool."
                )
        return overlap


def set_up(search: Search) -> Setup:
    """Tokenize the pool and the targets, once for all proxies, and refuse what cannot work."""
    require_predictor(search.predictor)
    stated = search.proxy_recipe()
    _check_recipe(stated)
    if search.candidates is not None:
        read_candidates(search.candidates, list(stated.data.sources))
    base = with_weights(without_reports(stated), None)
    larger = Recipe.from_dict(
        stated_values(base), search.confirm.overrides, origin="confirm.overrides"
    )
    if any(stage.weights for stage in larger.stages):
        raise RecipeError("confirm.overrides: a search sets the weights, and no stage may.")
    if search.edition > 1 and (reason := why_seeds_agree(larger)):
        raise RecipeError(f"recipe: {reason}")
    proxy = _scored(base, search, base.data.seq_len, for_verdict=False)
    judge = _scored(larger, search, base.data.seq_len, for_verdict=True)
    pool = preflight(proxy)
    if search.edition > 1:
        texts = _target_texts([*proxy.eval.tasks, *judge.eval.tasks], proxy.data.cache_dir)
        proxy, judge = proxy.with_overrides(texts), judge.with_overrides(texts)
    prepared, judge_prepared = preflight(proxy), preflight(judge)
    for run in (prepared, judge_prepared):
        refuse_unreached(run.recipe, run.steps)
    proxy = with_versions(proxy, prepared.recipe.plugins)
    judge = with_versions(judge, judge_prepared.recipe.plugins)
    tokenizer = prepared.tokenizer
    if judge_prepared.tokenizer.fingerprint != tokenizer.fingerprint:
        raise RecipeError("confirm.overrides: that model has another tokenizer than the proxy.")
    sources = _text_sources(pool)
    sizes = {name: source.token_count for name, source in sources.items()}
    note(f"The pool holds {short_count(sum(sizes.values()))} tokens in {len(sizes)} sources.")
    target_tokens = {
        name: [ids for task in tasks for ids in task_tokens(task, proxy.data, tokenizer)]
        for name, *tasks in zip(search.targets, proxy.eval.tasks, judge.eval.tasks, strict=True)
    }
    sample = np.concatenate([source.row(0).tokens for source in sources.values()])
    return Setup(
        search,
        proxy,
        judge,
        _run_tokens(prepared),
        _run_tokens(judge_prepared),
        sources,
        token_limits(sizes, search.budget, search.max_epochs),
        target_tokens,
        passage_length(max(1.0, float(tokenizer.token_bytes().take(sample, mode="clip").mean()))),
        prepared.hashed_base,
        judge_prepared.hashed_base,
    )


def with_weights(recipe: Recipe, weights: dict[str, float] | None) -> Recipe:
    """The recipe with these shares of the tokens. None mixes by size."""
    values = stated_values(recipe)
    values["data"]["weights_count"] = "tokens"
    for name, source in values["data"]["sources"].items():  # A name may hold a dot.
        source["weight"] = weights and weights[name]
    return Recipe.from_dict(values)


def read_candidates(given: list[Candidate] | str, sources: list[str]) -> list[Candidate]:
    if isinstance(given, str):
        table = read_mixtures(Path(given), sources)
        rows: list[dict[str, Any]] = [
            {"name": name, "weights": dict(zip(sources, row.tolist(), strict=True))}
            for name, row in zip(table.names, table.values, strict=True)
        ]
        given = [validate(Candidate, row, folder=None, origin=given) for row in rows]
    seen = set()
    for candidate in given:
        if unknown := [name for name in candidate.weights if name not in sources]:
            raise RecipeError(
                f"candidates: {candidate.name} has a weight for '{unknown[0]}', and the recipe's "
                f"sources are {', '.join(sources)}."
            )
        if candidate.name in seen:
            raise RecipeError(f"candidates: two are named {candidate.name}. Rename one.")
        seen.add(candidate.name)
    if len({json_sha256(candidate.weights) for candidate in given}) < FEWEST_RUNS:
        raise RecipeError(f"candidates: give at least {FEWEST_RUNS} different mixtures.")
    return given


def _check_recipe(recipe: Recipe) -> None:
    if len(recipe.data.sources) < 2:
        raise RecipeError(
            "recipe: a search needs at least two data.sources. `treadle mix cluster` splits one."
        )
    if any(stage.weights for stage in recipe.stages):
        raise RecipeError("recipe: a search sets the weights, so leave them out of stages.")
    if recipe.eval.tasks or recipe.eval.tasks_every:
        raise RecipeError("recipe: leave eval.tasks out, and list the tasks under `targets`.")
    if any(source.weight is not None for source in recipe.data.sources.values()):
        warn("the recipe's weights are replaced. The natural mixture is that of the sizes.")


def _scored(recipe: Recipe, search: Search, seq_len: int, *, for_verdict: bool) -> Recipe:
    tasks = [
        stated_values(target_task(name, target, seq_len, for_verdict=for_verdict))
        for name, target in search.targets.items()
    ]
    return recipe.with_overrides({"eval.tasks": tasks, "eval.tasks_every": _NEVER})


def _target_texts(tasks: list[Task], cache_dir: str | None) -> dict[str, Any]:
    """Overrides that keep the targets' text out of training."""
    specs: list[SourceSpec] = []
    for opened in (open_task(task) for task in tasks if task.name == LOSS):
        assert isinstance(opened, LossTask)
        if opened.source not in specs and kind_of(opened.source, cache_dir) != "examples":
            specs.append(opened.source)
    return {f"data.withhold.target-{n}": stated_values(spec) for n, spec in enumerate(specs, 1)}


def _text_sources(prepared: ResolvedRun) -> dict[str, TokenSource]:
    sources = {}
    for name, source in prepared.corpus.sources.items():
        if not isinstance(source, TokenSource):
            raise InputError(
                f"recipe: data.sources.{name} holds questions or chats, whose weights count "
                "examples. A search mixes tokens, so give it text."
            )
        sources[name] = source
    return sources


def _run_tokens(prepared: ResolvedRun) -> int:
    stages = prepared.timeline.stages
    return stages.tokens(prepared.steps) - stages.tokens(carried(prepared.recipe)[0])
