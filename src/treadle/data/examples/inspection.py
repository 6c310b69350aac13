"""What training will make of a question file, and which rows deserve a look."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Any

from treadle.data.examples.encoded import encode_examples
from treadle.data.examples.reading import Example, Reading, read_examples
from treadle.data.examples.source import TokenizedExample, fit_example
from treadle.data.examples.split import comparable
from treadle.data.tables.records import Place
from treadle.recipe.data import SourceSpec
from treadle.text.tokenizer import Tokenizer

Stretch = tuple[str, bool]
"""Text, and whether it is trained on."""


@dataclass(frozen=True)
class Finding:
    places: list[Place]
    reason: str

    def as_dict(self) -> dict[str, Any]:
        rows, files = [p.number for p in self.places], [p.origin for p in self.places]
        return {"rows": rows, "files": files, "reason": self.reason}


@dataclass(frozen=True)
class ExampleInspection:
    reading: Reading
    shown: list[list[Stretch]]
    """The first examples, as the model reads them."""
    findings: dict[str, list[Finding]]
    """`empty`, `duplicate`, `conflicting` and, given a tokenizer, `overlong`."""
    tokens: dict[str, int] | None

    def as_dict(self) -> dict[str, Any]:
        return {
            "kind": "examples",
            "count": len(self.reading.examples),
            "columns": self.columns(),
            "samples": [example.messages for example in self.reading.examples[: len(self.shown)]],
            "trained": [[text for text, trained in parts if trained] for parts in self.shown],
            "tokens": self.tokens,
            **{kind: [f.as_dict() for f in found] for kind, found in self.findings.items()},
        }

    def columns(self) -> list[dict[str, str]]:
        return [{k: v for k, v in asdict(layout).items() if v} for layout in self.reading.layouts]


def inspect_examples(
    spec: SourceSpec, tokenizer: Tokenizer | None, seq_len: int, show: int
) -> ExampleInspection:
    reading = read_examples(spec)
    examples = reading.examples
    findings = {
        "empty": [Finding([place], f"{why}; left out") for place, why in reading.unusable],
        "duplicate": _duplicates(examples),
        "conflicting": _conflicts(examples),
    }
    if tokenizer is None:
        return ExampleInspection(
            reading, [_as_turns(e, spec) for e in examples[:show]], findings, None
        )
    chats = encode_examples(examples, tokenizer)
    items = [fit_example(e, chat, spec, seq_len) for e, chat in zip(examples, chats, strict=True)]
    findings["overlong"] = [_overlong(item, seq_len) for item in items if item.length > seq_len]
    tokens = {
        "total": sum(len(item.ids[1:]) for item in items),
        "trained": sum(int(item.trained.sum()) for item in items),
        "longest": max((item.length for item in items), default=0),
    }
    return ExampleInspection(
        reading, [_as_tokens(i, tokenizer) for i in items[:show]], findings, tokens
    )


def _groups(examples: Sequence[Example], key: Callable[[Example], Hashable]) -> list[list[Example]]:
    groups = defaultdict(list)
    for example in examples:
        groups[key(example)].append(example)
    return list(groups.values())


def _prompt(example: Example) -> tuple[str, ...]:
    return tuple(comparable(message["content"]) for message in example.messages[:-1])


def _answer(example: Example) -> str:
    return comparable(example.messages[-1]["content"])


def _duplicates(examples: Sequence[Example]) -> list[Finding]:
    groups = _groups(examples, lambda example: (_prompt(example), _answer(example)))
    return [_about(group, "the same answer") for group in groups if len(group) > 1]


def _conflicts(examples: Sequence[Example]) -> list[Finding]:
    groups = (group for group in _groups(examples, _prompt) if len(set(map(_answer, group))) > 1)
    return [_about(group, "different answers") for group in groups]


def _about(group: list[Example], what: str) -> Finding:
    question = group[0].messages[-2]["content"]
    short = question if len(question) <= 60 else question[:57] + "..."
    return Finding([example.place for example in group], f"{what} to {short!r}")


def _overlong(item: TokenizedExample, seq_len: int) -> Finding:
    fate = "the answer is cut short" if len(item.ids) else "left out, as no answer fits"
    return Finding([item.example.place], f"{item.length:,} tokens, over {seq_len:,}; {fate}")


def _as_turns(example: Example, spec: SourceSpec) -> list[Stretch]:
    parts = []
    for number, message in enumerate(example.messages):
        parts.append(("\n" * bool(number) + f"{message['role']}: ", False))
        parts.append((message["content"], message["role"] == "assistant" or spec.loss_on == "all"))
    return parts


def _as_tokens(item: TokenizedExample, tokenizer: Tokenizer) -> list[Stretch]:
    parts, start = [], 0
    for trained, run in groupby(item.trained.tolist()):
        end = start + len(list(run))
        parts.append((tokenizer.decode(item.ids[start:end]), trained))
        start = end
    return parts
