"""What training will make of a question file, and which rows deserve a look."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any

from treadle.data.examples.example import Example
from treadle.data.examples.losses import unused_parts
from treadle.data.examples.reading import Reading, read_examples
from treadle.data.examples.split import comparable
from treadle.data.examples.tokenized import TokenizedExample, tokenize
from treadle.recipe.data import SourceSpec
from treadle.tables.records import RowLocation
from treadle.text.messages import is_learned, message_text
from treadle.text.tokenizer import Tokenizer

Stretch = tuple[str, bool]
"""Text, and whether it is trained on."""


@dataclass(frozen=True)
class Finding:
    places: list[RowLocation]
    reason: str

    def as_dict(self) -> dict[str, Any]:
        rows, files = [p.number for p in self.places], [p.origin for p in self.places]
        return {"rows": rows, "files": files, "reason": self.reason}


@dataclass(frozen=True)
class ExampleInspection:
    reading: Reading
    shown: list[list[list[Stretch]]]
    """The rows of each of the first examples, as the model reads them."""
    findings: dict[str, list[Finding]]
    """`empty`, `marked`, `duplicate`, `conflicting` and, given a tokenizer, `overlong`."""
    tokens: dict[str, int] | None

    def as_dict(self) -> dict[str, Any]:
        return {
            "kind": "pairs" if self.has_pairs else "prompts" if self.has_prompts else "examples",
            "count": len(self.reading.examples),
            "columns": self.columns(),
            "unused": self.unused(),
            "samples": [example.messages for example in self.reading.examples[: len(self.shown)]],
            "rendered": self.shown,
            "trained": [
                [text for row in rows for text, trained in row if trained] for rows in self.shown
            ],
            "tokens": self.tokens,
            **{kind: [f.as_dict() for f in found] for kind, found in self.findings.items()},
        }

    @property
    def has_pairs(self) -> bool:
        return any(layout.rejected for layout in self.reading.layouts)

    @property
    def has_prompts(self) -> bool:
        return any(example.task for example in self.reading.examples)

    def columns(self) -> list[dict[str, str]]:
        return [layout.parts() for layout in self.reading.layouts]

    def unused(self) -> list[str]:
        return unused_parts(self.reading)


def inspect_examples(
    spec: SourceSpec, tokenizer: Tokenizer | None, seq_len: int, show: int
) -> ExampleInspection:
    reading = read_examples(spec)
    if tokenizer is None:
        shown = [list(map(_as_turns, example.sides)) for example in reading.examples[:show]]
        return ExampleInspection(reading, shown, _findings(reading), None)
    reading, items = tokenize(reading, tokenizer, seq_len)
    overlong = [_overlong(item, seq_len) for item in items if item.length > seq_len]
    sides = [side for item in items for side in item.sides]
    tokens = {
        "total": sum(len(side.ids[1:]) for side in sides),
        "trained": sum(int(side.trained.sum()) for side in sides),
        "longest": max((item.length for item in items), default=0),
    }
    by_example = islice(groupby(sides, lambda item: id(item.example)), show)
    shown = [[_as_tokens(item, tokenizer) for item in rows] for _, rows in by_example]
    return ExampleInspection(reading, shown, _findings(reading) | {"overlong": overlong}, tokens)


def _findings(reading: Reading) -> dict[str, list[Finding]]:
    return {
        "empty": [Finding([place], f"{why}; left out") for place, why in reading.unusable],
        "marked": [Finding([place], f"{why}; left out") for place, why in reading.unwanted],
        "duplicate": _duplicates(reading.examples),
        "conflicting": _conflicts(reading.examples),
    }


def _groups(examples: Sequence[Example], key: Callable[[Example], Hashable]) -> list[list[Example]]:
    groups = defaultdict(list)
    for example in examples:
        groups[key(example)].append(example)
    return list(groups.values())


def _prompt(example: Example) -> tuple[str, ...]:
    said = (comparable(message_text(message)) for message in example.messages[:-1])
    return (str(example.variables), *said)


def _answer(example: Example) -> tuple[str, ...]:
    return tuple(comparable(message_text(side.messages[-1])) for side in example.sides)


def _duplicates(examples: Sequence[Example]) -> list[Finding]:
    groups = _groups(examples, lambda example: (_prompt(example), _answer(example)))
    return [_about(group, "the same answer") for group in groups if len(group) > 1]


def _conflicts(examples: Sequence[Example]) -> list[Finding]:
    if examples and examples[0].rejected:  # Many pairs for one prompt are usual.
        same = _groups(examples, lambda pair: (_prompt(pair), frozenset(_answer(pair))))
        what = "opposite choices between two answers"
    else:
        same, what = _groups(examples, _prompt), "different answers"
    return [_about(group, what) for group in same if len(set(map(_answer, group))) > 1]


def _about(group: list[Example], what: str) -> Finding:
    question = group[0].messages[-2]["content"]
    short = question if len(question) <= 60 else question[:57] + "..."
    return Finding([example.place for example in group], f"{what} to {short!r}")


def _overlong(item: TokenizedExample, seq_len: int) -> Finding:
    fate = "the answer is cut short" if len(item.ids) else "left out, as no answer fits"
    return Finding([item.example.place], f"{item.length:,} tokens, over {seq_len:,}; {fate}")


def _as_turns(example: Example) -> list[Stretch]:
    parts = []
    for number, message in enumerate(example.messages[: -1 if example.task else None]):
        if not example.is_plain:
            line_break = "\n" if number else ""
            parts.append((f"{line_break}{message['role']}: ", False))
        parts.append((message_text(message), is_learned(message) or example.trains_all))
    return parts


def _as_tokens(item: TokenizedExample, tokenizer: Tokenizer) -> list[Stretch]:
    parts, start = [], 0
    for trained, run in groupby(item.trained.tolist()):
        end = start + len(list(run))
        parts.append((tokenizer.decode(item.ids[start:end]), trained))
        start = end
    return parts
