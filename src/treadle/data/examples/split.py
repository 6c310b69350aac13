"""Choosing held-out examples that share no question with training."""

import hashlib
from collections import Counter
from collections.abc import Sequence

DEFAULT_FRACTION = 0.1
MOST_BY_DEFAULT = 500


def held_out_questions(questions: Sequence[str], fraction: float | None) -> set[str]:
    """Questions that, with all their repeats, make up `fraction` of the examples.

    The choice depends on the questions alone: not on the seed, nor on the order of the rows.
    """
    repeats = Counter(questions)
    if fraction == 0 or len(repeats) < 2:
        return set()
    if fraction is None:
        fraction = min(DEFAULT_FRACTION, MOST_BY_DEFAULT / len(questions))
    room = min(max(1, round(fraction * len(questions))), len(questions) - 1)
    shuffled = sorted(repeats, key=lambda question: hashlib.sha256(question.encode()).digest())
    chosen = set()
    for question in shuffled:
        if repeats[question] <= room:
            chosen.add(question)
            room -= repeats[question]
    return chosen or {min(shuffled, key=repeats.__getitem__)}
