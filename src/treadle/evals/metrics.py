"""Averages with their standard errors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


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
