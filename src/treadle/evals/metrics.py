"""Judging answers, and averages with their standard errors."""

import math
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

_ARTICLES = ("a", "an", "the")


@dataclass(frozen=True)
class Scores:
    """One task's outcome."""

    summary: dict[str, Any]
    """`count`, each metric, and its standard error under `METRIC_stderr`."""
    examples: list[dict[str, Any]] = field(default_factory=list)


def ratio(name: str, amounts: Sequence[float], sizes: Sequence[float]) -> dict[str, Any]:
    """The total amount over the total size, with its standard error across the examples."""
    count, size = len(amounts), math.fsum(sizes)
    if size == 0:
        return {name: None, f"{name}_stderr": None}
    value = math.fsum(amounts) / size
    squares = math.fsum((a - value * s) ** 2 for a, s in zip(amounts, sizes, strict=True))
    error = math.sqrt(squares * count / (count - 1)) / size if count > 1 else None
    return {name: value, f"{name}_stderr": error}


def means(examples: Sequence[dict[str, Any]], *names: str) -> dict[str, Any]:
    summary: dict[str, Any] = {"count": len(examples)}
    for name in names:
        summary |= ratio(name, [example[name] for example in examples], [1] * len(examples))
    return summary


def answer_words(text: str) -> list[str]:
    """Without case, punctuation and articles, unless they are all that the answer consists of."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    kept = (c for c in folded if c not in string.punctuation and unicodedata.category(c)[0] != "P")
    words = "".join(kept).split()
    return [word for word in words if word not in _ARTICLES] or words or folded.split()


def exact_match(written: str, answers: Sequence[str]) -> int:
    return int(answer_words(written) in map(answer_words, answers))


def word_f1(written: str, answers: Sequence[str]) -> float:
    """The overlap in words with the nearest of `answers`, as SQuAD measures it."""
    ours = Counter(answer_words(written))
    references = (Counter(answer_words(answer)) for answer in answers)
    return max(2 * (ours & its).total() / max(1, ours.total() + its.total()) for its in references)
