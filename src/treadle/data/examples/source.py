"""Questions and chats as a source of rows."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from treadle.cache import token_cache
from treadle.data.examples.drills import Drills
from treadle.data.examples.example import Example
from treadle.data.examples.losses import (
    refuse_heavy_loss,
    warn_about_losses,
    warn_about_rows,
    warn_once,
)
from treadle.data.examples.reading import Reading, read_examples
from treadle.data.examples.split import comparable, held_out_questions
from treadle.data.examples.tokenized import TokenizedExample, tokenize
from treadle.data.rows import IGNORED, Row
from treadle.errors import InputError
from treadle.recipe.data import DEFAULT_SEQ_LEN, Data, SourceSpec
from treadle.text.messages import message_text
from treadle.text.tokenizer import Tokenizer

_PLAIN_NOTE = (
    "prompts and completions that are text get no chat template. To make chats of them, add "
    "--question prompt --answer completion, or the source's `question` and `answer` keys."
)
_PLAIN_KIND_NOTE = (
    "{} that are text get no chat template. To make chats of them, name the column of "
    "questions: --question prompt, or the source's `question` key."
)
_LONGEST_ROW = 4096


@dataclass(frozen=True, eq=False)
class ExampleSource:
    """One example to a row. A pair's rejected answer is its row's partner."""

    items: Sequence[TokenizedExample]
    drills: Drills | None = None

    @cached_property
    def fingerprint(self) -> str:
        sides = [side for item in self.items for side in item.sides]
        digest = hashlib.sha256(np.array([len(item.ids) for item in sides], "<i8").tobytes())
        for item in sides:
            digest.update(item.ids.astype("<i4").tobytes() + item.trained.tobytes())
            if task := item.example.task:
                digest.update(json.dumps([task.references, task.columns]).encode())
        if self.drills:
            for row in map(self.row, range(len(self))):
                digest.update(row.tokens.astype("<i4").tobytes())
                digest.update(row.targets.astype("<i4").tobytes())
        return digest.hexdigest()

    @cached_property
    def token_count(self) -> int:
        if self.drills:
            return sum(len(self.row(index).tokens) for index in range(len(self)))
        return sum(len(side.ids) - 1 for item in self.items for side in item.sides)

    def __len__(self) -> int:
        return len(self.items)

    def row(self, index: int) -> Row:
        row = _as_row(self.items[index])
        return self.drills.added_to(row) if self.drills else row

    def examples(self) -> list[Example]:
        return list({id(item.example): item.example for item in self.items}.values())

    def questions(self) -> list[str]:
        return [comparable(item.example.question) for item in self.items]

    def select(self, chosen: Sequence[bool]) -> Self:
        items = [item for item, keep in zip(self.items, chosen, strict=True) if keep]
        return replace(self, items=items)


def _as_row(item: TokenizedExample) -> Row:
    ids = item.ids.astype(np.int64)
    if item.example.task:
        return Row(ids, np.full_like(ids, IGNORED), task=item.example.task)
    partners = (_as_row(item.rejected),) if item.rejected else ()
    return Row(ids[:-1], np.where(item.trained[1:], ids[1:], IGNORED), partners=partners)


@dataclass(frozen=True)
class Split:
    train: ExampleSource
    validation: ExampleSource | None


def longest_row(context: int) -> int:
    """Where fine-tuning cuts the examples of such a model, unless it is told otherwise."""
    return min(_LONGEST_ROW, max(context, DEFAULT_SEQ_LEN))


def longest_example(spec: SourceSpec, data: Data, tokenizer: Tokenizer) -> int:
    """The `seq_len` at which none of a source's examples is cut short."""
    return max((item.length for item in _tokenize(spec, data, tokenizer)[1]), default=0)


def _tokenize(
    spec: SourceSpec, data: Data, tokenizer: Tokenizer
) -> tuple[Reading, list[TokenizedExample]]:
    reading = read_examples(spec, data.cache_dir)
    return tokenize(reading, tokenizer, data.seq_len, token_cache(data.cache_dir))


def open_all_examples(
    spec: SourceSpec, data: Data, tokenizer: Tokenizer, *, to_train: bool = False
) -> ExampleSource:
    """Every example that has something to train on. The others are warned about."""
    reading, items = _tokenize(spec, data, tokenizer)
    kept = [item for item in items if len(item.ids)]
    if not items:
        place, reason = (reading.unusable or reading.unwanted)[0]
        raise InputError(f"{reading.origin} has no usable row. At {place}, {reason}.")
    if not kept:
        raise InputError(
            f"{reading.origin}: no answer begins within data.seq_len ({data.seq_len}) tokens. "
            f"Raise it: the longest example needs {max(item.length for item in items)}."
        )
    if to_train:
        refuse_heavy_loss(reading, items, data)
    warn_about_losses(reading, items, data.seq_len)
    if tokenizer.chat_template and (note := plain_note(reading.examples)):
        warn_once(f"{reading.origin}: {note}")
    return ExampleSource(kept)


def plain_note(examples: Iterable[Example]) -> str | None:
    plain = next((example for example in examples if example.is_plain), None)
    if plain is None:
        return None
    if plain.rejected or plain.task:
        return _PLAIN_KIND_NOTE.format("pairs" if plain.rejected else "prompts")
    return _PLAIN_NOTE


def has_chats(sources: Iterable[object]) -> bool:
    """Whether any of their rows goes through the chat template."""
    items = (item for s in sources if isinstance(s, ExampleSource) for item in s.items)
    return any(not item.example.is_plain for item in items)


def open_examples(
    specs: Mapping[str, SourceSpec],
    data: Data,
    tokenizer: Tokenizer,
    withheld: Iterable[object] = (),
) -> dict[str, Split]:
    """Sources split together, so that none trains on a question that another holds out.

    None trains on a prompt of the `withheld` sources either.
    """
    sources = {
        name: open_all_examples(spec, data, tokenizer, to_train=True)
        for name, spec in specs.items()
    }
    others = (source for source in withheld if isinstance(source, ExampleSource))
    prompts = {_prompt(example) for source in others for example in source.examples()}
    fraction = 0 if data.given_validation else data.validation_fraction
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
        if prompts:
            train = _without(prompts, train, name)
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
        warn_about_rows(shared, "held out, yet with a question that is also trained on")


def _prompt(example: Example) -> tuple[str, ...]:
    said = (message for message in example.messages[:-1] if message["role"] != "system")
    return tuple(comparable(message_text(message)) for message in said)


def _without(prompts: set[tuple[str, ...]], source: ExampleSource, name: str) -> ExampleSource:
    is_new = [_prompt(item.example) not in prompts for item in source.items]
    if not any(is_new):
        raise InputError(
            f"Every prompt of the source '{name}' is also in the validation or test data. Hold out "
            "other examples, or set data.mask_held_out=false."
        )
    copies = source.select([not new for new in is_new]).examples()
    warn_about_rows([example.place for example in copies], "left out as also in held-out data")
    return source.select(is_new)


def _split_keys(source: ExampleSource) -> list[str]:
    if len(set(source.questions())) > 1:
        return [item.example.question for item in source.items]
    # One request, such as "Summarize this", with many contexts: they are what differs.
    return [str(item.example.messages[:-1]) for item in source.items]
