"""Questions and chats as a source of rows."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from treadle.console import warn
from treadle.data.cache import cache_folder
from treadle.data.examples.drills import Drills
from treadle.data.examples.encoded import encode_examples
from treadle.data.examples.reading import Example, Reading, read_examples
from treadle.data.examples.split import comparable, held_out_questions
from treadle.data.rows import IGNORED, Row
from treadle.data.tables.records import Place
from treadle.errors import InputError
from treadle.recipe.data import DEFAULT_SEQ_LEN, Data, SourceSpec
from treadle.text.chat import EncodedChat
from treadle.text.tokenizer import Tokenizer

_LONGEST_ROW = 4096
_warn_once = cache(warn)  # One command opens a source several times.


@dataclass(frozen=True, slots=True)
class TokenizedExample:
    example: Example
    ids: NDArray[np.int32]
    """Up to the last trained token, and cut to fit a row. Empty if no answer is left."""
    trained: NDArray[np.bool_]
    length: int
    """The positions that the whole example needs."""


def fit_example(
    example: Example, chat: EncodedChat, spec: SourceSpec, seq_len: int
) -> TokenizedExample:
    trained = chat.in_answer.copy() if spec.loss_on == "answers" else np.ones_like(chat.in_answer)
    trained[:1] = False  # Nothing comes before the first token to predict it from.
    last = int(np.flatnonzero(trained).max(initial=0))
    # The last token is only a target, so a row of seq_len positions holds one token more.
    end = int(np.flatnonzero(trained[: seq_len + 1]).max(initial=-1)) + 1
    return TokenizedExample(example, chat.ids[:end], trained[:end], last)


@dataclass(frozen=True, eq=False)
class ExampleSource:
    """One example to a row."""

    items: Sequence[TokenizedExample]
    drills: Drills | None = None

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(np.array([len(item.ids) for item in self.items], "<i8").tobytes())
        for item in self.items:
            digest.update(item.ids.astype("<i4").tobytes() + item.trained.tobytes())
        for row in map(self.row, range(len(self))) if self.drills else ():
            digest.update(row.tokens.astype("<i4").tobytes() + row.targets.astype("<i4").tobytes())
        return digest.hexdigest()

    @cached_property
    def token_count(self) -> int:
        if self.drills:
            return sum(len(self.row(index).tokens) for index in range(len(self)))
        return sum(len(item.ids) - 1 for item in self.items)

    def __len__(self) -> int:
        return len(self.items)

    def row(self, index: int) -> Row:
        item = self.items[index]
        ids = item.ids.astype(np.int64)
        row = Row(ids[:-1], np.where(item.trained[1:], ids[1:], IGNORED))
        return self.drills.added_to(row) if self.drills else row

    def questions(self) -> list[str]:
        return [comparable(item.example.question) for item in self.items]

    def select(self, chosen: Sequence[bool]) -> Self:
        items = [item for item, keep in zip(self.items, chosen, strict=True) if keep]
        return replace(self, items=items)


@dataclass(frozen=True)
class Split:
    train: ExampleSource
    validation: ExampleSource | None


def longest_row(context: int, sliding_window: int | None) -> int:
    """Where fine-tuning cuts the examples of such a model, unless it is told otherwise."""
    return min(_LONGEST_ROW, max(context, DEFAULT_SEQ_LEN), sliding_window or _LONGEST_ROW)


def longest_example(spec: SourceSpec, data: Data, tokenizer: Tokenizer) -> int:
    """The `seq_len` at which none of a source's examples is cut short."""
    return max((item.length for item in _tokenize(spec, data, tokenizer)[1]), default=0)


def _tokenize(
    spec: SourceSpec, data: Data, tokenizer: Tokenizer
) -> tuple[Reading, list[TokenizedExample]]:
    reading = read_examples(spec, data.cache_dir)
    chats = encode_examples(reading.examples, tokenizer, cache_folder(data.cache_dir))
    pairs = zip(reading.examples, chats, strict=True)
    return reading, [fit_example(example, chat, spec, data.seq_len) for example, chat in pairs]


def open_all_examples(spec: SourceSpec, data: Data, tokenizer: Tokenizer) -> ExampleSource:
    """Every example that has something to train on. The others are warned about."""
    reading, items = _tokenize(spec, data, tokenizer)
    kept = [item for item in items if len(item.ids)]
    if not items:
        place, reason = reading.unusable[0]
        raise InputError(f"{reading.origin} has no usable row. At {place}, {reason}.")
    if not kept:
        raise InputError(
            f"{reading.origin}: no answer begins within data.seq_len ({data.seq_len}) tokens. "
            f"Raise it: the longest example needs {max(item.length for item in items)}."
        )
    overlong = [item for item in items if item.length > data.seq_len]
    too_long = f"longer than data.seq_len ({data.seq_len})"
    _warn_about([place for place, _ in reading.unusable], "left out as empty or unusable")
    _warn_about([i.example.place for i in overlong if len(i.ids)], f"cut short as {too_long}")
    _warn_about([i.example.place for i in overlong if not len(i.ids)], f"left out as {too_long}")
    return ExampleSource(kept)


def open_examples(
    specs: Mapping[str, SourceSpec], data: Data, tokenizer: Tokenizer
) -> dict[str, Split]:
    """Sources split together, so that none trains on a question that another holds out."""
    sources = {name: open_all_examples(spec, data, tokenizer) for name, spec in specs.items()}
    fraction = 0 if data.validation else data.validation_fraction
    questions = {name: _split_keys(source) for name, source in sources.items()}
    held_out = set[str]().union(*(held_out_questions(q, fraction) for q in questions.values()))
    splits = {}
    for name, source in sources.items():
        is_held_out = [comparable(question) in held_out for question in questions[name]]
        validation, train = source.select(is_held_out), source.select([not h for h in is_held_out])
        if not train.items:
            raise InputError(
                f"Every question of the source '{name}' is held out by another source. "
                "Remove it, or set data.validation_fraction=0."
            )
        if share := specs[name].loop_drills:
            ids = np.unique(np.concatenate([item.ids for item in train.items])).tolist()
            train = replace(train, drills=Drills.of(share, data.seq_len, tokenizer, ids))
        splits[name] = Split(train, validation if validation.items else None)
    return splits


def warn_about_shared_questions(training: Sequence[object], held_out: Sequence[object]) -> None:
    """Point out the rows of a validation or test file whose question is also trained on."""
    trained = {q for s in training if isinstance(s, ExampleSource) for q in s.questions()}
    for source in held_out:
        items = source.items if isinstance(source, ExampleSource) else []
        shared = [i.example.place for i in items if comparable(i.example.question) in trained]
        _warn_about(shared, "held out, yet with a question that is also trained on")


def _split_keys(source: ExampleSource) -> list[str]:
    if len(set(source.questions())) > 1:
        return [item.example.question for item in source.items]
    # One request, such as "Summarize this", with many contexts: they are what differs.
    return [str(item.example.messages[:-1]) for item in source.items]


def _warn_about(places: Sequence[Place], what: str) -> None:
    if places:
        count = "1 row is" if len(places) == 1 else f"{len(places):,} rows are"
        _warn_once(f"{count} {what}, first at {places[0]}. `treadle inspect` shows more.")
