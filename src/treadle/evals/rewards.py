"""Rewards: what an answer that the model wrote is worth."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, ClassVar

from treadle.errors import TreadleError
from treadle.evals.answers import (
    answer_words,
    final_answer,
    judge_final_answer,
    last_number,
    split_thought,
)
from treadle.plugins.choosing import chosen_class
from treadle.recipe.rewards import RewardSpec


@dataclass(frozen=True)
class Attempt:
    """One answer of the model to one row."""

    text: str
    """Without the token that ended it."""
    has_ended: bool = True
    """False if it was cut off."""
    prompt: str = ""
    """As the model read it, in its chat template."""
    references: Sequence[str] = ()
    """The row's right answers, if it has any."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The row's other columns."""

    @property
    def conclusion(self) -> str:
        """What follows its reasoning. It is empty if the reasoning has not ended."""
        return split_thought(self.text, self.prompt)[1] or ""


class Reward:
    """The base of a plug-in's reward."""

    plugin_kind: ClassVar[str] = "reward"
    options: Any

    def score(self, attempt: Attempt) -> float:
        """More is better. Only differences between answers to one prompt count."""
        raise NotImplementedError


class _FinalAnswer(Reward):
    def score(self, attempt: Attempt) -> float:
        said = attempt.conclusion
        if judge_final_answer(said, attempt.references)["exact_match"]:
            return 1
        rights = map(final_answer, attempt.references)
        numbers = {last_number(right) for right in rights if _is_number(right)}
        return last_number(final_answer(said)) in numbers


def _is_number(text: str) -> bool:
    return len(answer_words(text)) == 1 and last_number(text) is not None


@dataclass
class _Pattern(Reward):
    regex: str

    def score(self, attempt: Attempt) -> float:
        return re.search(self.regex, attempt.text, re.DOTALL) is not None


@dataclass
class _Json(Reward):
    keys: Sequence[str]

    def score(self, attempt: Attempt) -> float:
        try:  # `int` refuses NaN and Infinity, which are not JSON.
            value = json.loads(attempt.conclusion, parse_constant=int)
        except (ValueError, RecursionError):
            return 0
        return isinstance(value, dict) and all(key in value for key in self.keys)


class WeightedRewards:
    def __init__(self, specs: Mapping[str, RewardSpec]) -> None:
        self._specs = specs
        self._rewards = {label: _build(spec) for label, spec in specs.items()}

    def scores(self, attempt: Attempt) -> dict[str, float]:
        """Each reward's own value, before its weight."""
        scores = {}
        for label, reward in self._rewards.items():
            score: Any = reward.score(attempt)
            score = score.item() if hasattr(score, "item") else score  # NumPy's and torch's.
            if not (isinstance(score, Real) and math.isfinite(score)):
                raise TreadleError(
                    f"The reward '{label}' gave {score!r}, and not a finite number, "
                    f"for the answer {attempt.text[:200]!r}."
                )
            scores[label] = float(score)
        return scores

    def total(self, scores: Mapping[str, float]) -> float:
        return math.fsum(spec.weight * scores[label] for label, spec in self._specs.items())


def _build(spec: RewardSpec) -> Reward:
    if spec.plugin_name:
        reward: Reward = chosen_class("reward", spec)()
        return reward
    if spec.regex:
        return _Pattern(spec.regex)
    return _Json(spec.keys or ()) if spec.name == "json" else _FinalAnswer()
