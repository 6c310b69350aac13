"""Drills that teach a model to leave a loop.

A model that has repeated itself grows ever surer that it will again, and clean answers never
show it otherwise. A drill puts repeats into an answer. They are not trained on, except that after
each the target is the way out.
"""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from treadle.data.rows import IGNORED, Ids, Row
from treadle.text.tokenizer import Tokenizer

_CYCLE_LINES, _LINE_REPEATS = (1, 3), (2, 4)  # The least and the most.
_PHRASE_TOKENS, _PHRASE_REPEATS = (2, 6), (3, 6)


@dataclass(frozen=True)
class Drills:
    share: float
    seq_len: int
    line_ends: Ids
    numerals: Ids

    @classmethod
    def of(cls, share: float, seq_len: int, tokenizer: Tokenizer, ids: Iterable[int]) -> Self:
        """For rows that have no tokens but `ids`."""
        texts = {token: tokenizer.decode([token]) for token in ids}
        line_ends = [token for token, text in texts.items() if text.endswith("\n")]
        numerals = [token for token, text in texts.items() if text.isdecimal()]
        return cls(share, seq_len, np.array(line_ends, np.int64), np.array(numerals, np.int64))

    def added_to(self, row: Row) -> Row:
        """The row with a drill in its last answer, if there is room. Only its tokens decide."""
        chance = np.random.default_rng(zlib.crc32(row.tokens.astype("<i4").tobytes()))
        if chance.random() >= self.share:
            return row
        start = int(np.flatnonzero(row.targets == IGNORED).max(initial=-1)) + 2
        answer, end = row.tokens[start:], int(row.targets[-1])
        drills = [*self._of_lines(answer, end, chance), *_of_a_phrase(answer, chance)]
        for place, drill in sorted(drills, key=lambda pair: -pair[0]):
            if len(row.tokens) + len(drill.tokens) <= self.seq_len:
                tokens = np.insert(row.tokens, start + place, drill.tokens)
                row = Row(tokens, np.insert(row.targets, start + place, drill.targets))
        return row

    def _of_lines(
        self, answer: Ids, end: int, chance: np.random.Generator
    ) -> list[tuple[int, Row]]:
        """The way out of earlier lines is the answer's last line. The way out of that is `end`."""
        *lines, last = np.split(answer, np.flatnonzero(np.isin(answer[:-1], self.line_ends)) + 1)
        if not len(last):
            return []
        numerals = answer[np.isin(answer, self.numerals)]

        def repeats(cycle: list[Ids]) -> list[Ids]:
            copies = [cycle[n % len(cycle)].copy() for n in range(_between(chance, _LINE_REPEATS))]
            if chance.random() < 0.5:  # Many loops vary their numbers.
                for copy in copies:
                    places = np.isin(copy, self.numerals)
                    copy[places] = chance.choice(numerals, places.sum())
            return copies

        if not lines:
            return [(len(answer), _drill(repeats([last]), end))]
        before = lines[: _between(chance, (1, len(lines)))]
        cycle = before[-_between(chance, _CYCLE_LINES) :]
        return [
            (sum(map(len, before)), _drill(repeats(cycle), int(last[0]))),
            (len(answer), _drill(repeats([np.append(lines[-1][-1], last)]), end)),
        ]


def _of_a_phrase(answer: Ids, chance: np.random.Generator) -> list[tuple[int, Row]]:
    """A drill that repeats a phrase.

    The way out is what follows the phrase. One repeat is often right, so it gets no target.
    """
    length = _between(chance, _PHRASE_TOKENS)
    if len(answer) <= length:
        return []
    place = _between(chance, (length, len(answer) - 1))
    phrase, way_out = answer[place - length : place], int(answer[place])
    drill = _drill([phrase] * _between(chance, _PHRASE_REPEATS), way_out)
    drill.targets[:length] = IGNORED
    return [(place, drill)] if way_out != phrase[0] else []


def _drill(repeats: list[Ids], way_out: int) -> Row:
    tokens = np.concatenate(repeats)
    targets = np.full_like(tokens, IGNORED)
    targets[np.cumsum([len(repeat) for repeat in repeats]) - 1] = way_out
    return Row(tokens, targets)


def _between(chance: np.random.Generator, bounds: tuple[int, int]) -> int:
    return int(chance.integers(*bounds, endpoint=True))
