"""Checking the data of a run whose model writes answers of its own."""

import numpy as np

from treadle.console import warn
from treadle.data.corpus import Corpus
from treadle.data.examples.source import ExampleSource
from treadle.data.rows import Row
from treadle.errors import InputError, RecipeError
from treadle.recipe.schema import Recipe


def prompt_of(row: Row) -> list[int]:
    """All before its last answer."""
    is_target = row.targets >= 0
    starts = np.flatnonzero(is_target & ~np.r_[False, is_target[:-1]])
    ids: list[int] = row.tokens[: starts[-1] + 1 if len(starts) else None].tolist()
    return ids


def check_sampling(recipe: Recipe, corpus: Corpus) -> None:
    objective, seq_len = recipe.objective, recipe.data.seq_len
    if objective.max_tokens is None or objective.plugin_name:
        return
    lengths = []
    for name, source in corpus.sources.items():
        if not isinstance(source, ExampleSource) or source.drills or _trains_all(source):
            raise RecipeError(
                f"objective.own_answers needs prompts, and the source '{name}' has none: it is "
                "text, or has loss_on or loop_drills."
            )
        lengths += [len(prompt_of(source.row(index))) for index in range(len(source))]
    needed = max(lengths) + objective.max_tokens - 1
    if cramped := sum(length + objective.max_tokens - 1 > seq_len for length in lengths):
        message = (
            f"data.seq_len ({seq_len}) leaves {cramped:,} of {len(lengths):,} prompts less room "
            f"than objective.max_tokens ({objective.max_tokens}). All have it from {needed} on."
        )
        if 2 * cramped > len(lengths):
            raise RecipeError(message)
        warn(message)
    if any(spec.name == "final_answer" for spec in objective.rewards.values()):
        _check_references(corpus)


def _trains_all(source: ExampleSource) -> bool:
    return any(example.trains_all for example in source.examples())


def _check_references(corpus: Corpus) -> None:
    sources = (*corpus.sources.values(), *corpus.validation.values(), *corpus.test.values())
    examples = [each for s in sources if isinstance(s, ExampleSource) for each in s.examples()]
    if lacking := [each.place for each in examples if each.task and not each.task.references]:
        raise InputError(
            f"The reward final_answer needs each prompt's right answer, and {len(lacking):,} of "
            f"{len(examples):,} rows have none, first at {lacking[0]}. Name their column with "
            "--answer (in a recipe, the source's `answer` key), or choose other objective.rewards."
        )
