"""Users' own multiple-choice and question files."""

import re
import string
from collections.abc import Callable, Iterable, Sequence

from treadle.console import warn
from treadle.data.examples.example import UnusableRow
from treadle.data.examples.layouts import QUESTION_COLUMNS, Columns, find_layout
from treadle.data.examples.reading import layout_finder
from treadle.data.examples.row_reader import RowReader
from treadle.errors import InputError
from treadle.evals.examples import MultipleChoice, Question, cell, list_cell, text_cell
from treadle.recipe.data import SourceSpec
from treadle.tables.cells import cell_text, column_key, find_column, list_columns, typed_text
from treadle.tables.records import Record
from treadle.text.messages import message_text

_OPTION_LISTS = ("choices", "options", "endings")
_OPTION_COLUMN = re.compile(r"(?:choice|option|answer|ending|sol)_?([a-z]|\d\d?)|([a-j])")
_GOLD_COLUMNS = ("answer", "label", "gold", "answerKey", "answer_key", "correct", "correct_answer")
_CHOICE_QUESTIONS = (*QUESTION_COLUMNS, "goal", "context")
_USUAL_COLUMNS = SourceSpec.model_construct()

Options = dict[str, str]
"""Texts by the letter or number that the file gives them."""


def is_header(columns: Sequence[str]) -> bool:
    return _has_options(columns) or find_layout(columns, _USUAL_COLUMNS) is not None


def read_own_file(records: Sequence[Record]) -> list[MultipleChoice] | list[Question]:
    columns = list(records[0].values)
    if not is_header(columns):
        raise InputError(
            f"{records[0].origin} has the columns {list_columns(columns)}. "
            "A task needs 'question' and 'answer', and for multiple choice also 'choices' "
            "(a list) or A, B, C... Rename the columns, or score a fine-tuning run's "
            "held_out.jsonl. For the loss on plain text, use loss=FILE."
        )
    if _has_options(columns):
        return _choices(records)
    questions, skipped = [], []
    layout_of = layout_finder(records, _USUAL_COLUMNS)
    for record in records:
        try:
            questions.append(_question(record, layout_of(record)))
        except UnusableRow as reason:
            skipped.append(f"{record.place}: {reason}")
    if skipped:  # As fine-tuning skips them, so that one file serves both.
        warn(f"{len(skipped)} of {len(records)} rows are not scored. {'; '.join(skipped[:5])}.")
    return questions


def _option_columns(columns: Iterable[str]) -> dict[str, str]:
    matches = ((_OPTION_COLUMN.fullmatch(column_key(column)), column) for column in columns)
    found = {match[1] or match[2]: column for match, column in matches if match}
    return dict(sorted(found.items(), key=lambda item: item[0].zfill(2)))


def _has_options(columns: Sequence[str]) -> bool:
    has_options = find_column(columns, *_OPTION_LISTS) or len(_option_columns(columns)) > 1
    return bool(has_options and find_column(columns, *_CHOICE_QUESTIONS))


def _question(record: Record, layout: Columns | None) -> Question:
    if layout is None:
        raise UnusableRow("the question or the answer is missing")
    example = RowReader(record, layout, _USUAL_COLUMNS).read()
    *chat, reply = example.messages
    if example.is_plain:
        return Question(chat[0]["content"], (reply["content"].strip(),))
    answers: tuple[str, ...] = (reply["content"] or message_text(reply),)
    is_pair = layout.answer and layout.question and len(chat) <= 2
    if is_pair and len(aliases := list_cell(record, layout.answer or "")) > 1:
        answers = aliases
    labels = {"user": "Question: ", "assistant": "Answer: "}
    prompt = "".join(f"{labels.get(turn['role'], '')}{turn['content']}\n" for turn in chat)
    return Question(f"{prompt}Answer:", answers, chat, example.variables)


def _choices(records: Sequence[Record]) -> list[MultipleChoice]:
    columns = list(records[0].values)
    question = find_column(columns, *_CHOICE_QUESTIONS) or "question"
    context = find_column([c for c in columns if c != question], "context", "passage")
    options = [_options(record) for record in records]
    golds = _golds(records, options, find_column(columns, *_GOLD_COLUMNS) or "answer")
    examples = []
    for record, its_options, gold in zip(records, options, golds, strict=True):
        passage = typed_text(record.values.get(context or ""))
        prompt = f"{passage}\nQuestion: {typed_text(text_cell(record, question))}\nAnswer:".lstrip()
        examples.append(MultipleChoice(prompt, tuple(its_options.values()), gold))
    return examples


def _options(record: Record) -> Options:
    if column := find_column(record.values, *_OPTION_LISTS):
        texts, value = list_cell(record, column), record.values[column]
        given = value.get("label") if isinstance(value, dict) else None
        labels = given if isinstance(given, list) else string.ascii_lowercase
        if len(labels) < len(texts):
            labels = [f"#{number}" for number in range(len(texts))]
        pairs = zip((cell_text(label).casefold() for label in labels), texts, strict=False)
    else:
        columns = _option_columns(record.values)
        pairs = zip(columns, (cell_text(record.values[c]) for c in columns.values()), strict=True)
    options = {label: typed_text(text) for label, text in pairs if text.strip()}
    if len(options) < 2:
        raise InputError(
            f'{record.place} has fewer than two choices. Give a list such as ["yes", "no"], or '
            "columns A, B, C..."
        )
    return options


def _golds(records: Sequence[Record], options: Sequence[Options], column: str) -> list[int]:
    """Where each right answer stands, by the one way of naming it that fits the whole file."""
    namings: dict[str, Callable[[Options], Iterable[object]]] = {
        "its text": lambda row: row.values(),
        "its label": lambda row: row,
        "its letter": lambda row: string.ascii_lowercase[: len(row)],
        "its number from 0": lambda row: range(len(row)),
        "its number from 1": lambda row: range(1, len(row) + 1),
    }
    fitting: dict[str, list[int]] = {naming: [] for naming in namings}
    for record, row in zip(records, options, strict=True):
        answer = typed_text(text_cell(record, column))
        places = {naming: _place(answer, namings[naming](row)) for naming in fitting}
        if all(place is None for place in places.values()):
            raise InputError(
                f"{record.place}: '{column}' is {answer[:60]!r}, which is none of the row's "
                f"{len(row)} choices. Name the right one by {', or '.join(fitting)}."
            )
        for naming, place in places.items():
            if place is None:
                del fitting[naming]
            else:
                fitting[naming].append(place)
    is_index = all(type(cell(record, column)) is int for record in records)
    if is_index and "its label" not in fitting and "its number from 0" in fitting:
        return fitting["its number from 0"]
    first, *others = fitting
    if first == "its number from 0" and others:
        raise InputError(
            f"{records[0].origin}: the numbers in '{column}' may count the choices from 0 or from "
            "1. Name the right ones by their letters (A, B, C...) or their text."
        )
    return fitting[first]


def _place(answer: str, names: Iterable[object]) -> int | None:
    """An exact match comes first; `(B)`, `b.` and `1.0` then count as `b` and `1`."""
    texts = [str(name) for name in names]
    if answer in texts:
        return texts.index(answer)
    loose = [text.casefold().removesuffix(".0").strip("().") for text in (answer, *texts)]
    return loose.index(loose[0], 1) - 1 if loose[0] in loose[1:] else None
