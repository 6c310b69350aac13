"""Choosing held-out examples that share no question with training."""

import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

DEFAULT_FRACTION = 0.1
MOST_BY_DEFAULT = 500
# What Unicode's case folding leaves apart: Turkish pairs I with a dotless i and i with a dotted I,
# and Greek drops its accents in capitals.
_LOST_IN_CAPITALS = re.compile("(?<=i)\u0307|(?<=[\u03b1-\u03c9])[\u0300-\u036f]+")


def comparable(text: str) -> str:
    """A form of `text` without case, spacing or closing punctuation."""
    letters = unicodedata.normalize("NFD", _folded(text)).replace("\u0131", "i")
    return _LOST_IN_CAPITALS.sub("", letters)


def held_out_questions(questions: Sequence[str], fraction: float | None) -> set[str]:
    """Questions, made `comparable`, that with all their repeats make up `fraction` of the examples.

    The choice depends on the questions alone: not on the seed, nor on the order of the rows.
    """
    repeats = defaultdict(list)
    for question in questions:
        repeats[comparable(question)].append(question)
    if fraction == 0 or len(repeats) < 2:
        return set()
    if fraction is None:
        fraction = min(DEFAULT_FRACTION, MOST_BY_DEFAULT / len(questions))
    room = min(max(1, round(fraction * len(questions))), len(questions) - 1)
    shuffled = sorted(repeats, key=lambda question: min(map(_lot, repeats[question])))
    chosen = set()
    for question in shuffled:
        if len(repeats[question]) <= room:
            chosen.add(question)
            room -= len(repeats[question])
    return chosen or {min(shuffled, key=lambda question: len(repeats[question]))}


def _folded(text: str) -> str:
    words = unicodedata.normalize("NFKC", text).casefold().split()
    return re.sub(r" ?[?.!。]{1,3}$", "", " ".join(words))


def _lot(question: str) -> bytes:
    """The question's place in the shuffle. Stored runs need it to stay as it is."""
    return hashlib.sha256(_folded(question).encode()).digest()
