"""The examples that tasks are made of, and how the published benchmarks' rows become them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from treadle.data.examples.example import Chat
from treadle.data.examples.values import parse_cell
from treadle.errors import InputError
from treadle.evals.answers import final_answer, last_number
from treadle.tables.cells import cell_text, find_column, list_columns
from treadle.tables.records import Record


@dataclass(frozen=True)
class MultipleChoice:
    """The model should find `options[gold]` the likeliest text after the prompt and a space."""

    prompt: str
    options: tuple[str, ...]
    gold: int

    @property
    def answer(self) -> str:
        return self.options[self.gold]


@dataclass(frozen=True)
class Question:
    """The model should write one of `answers` after the prompt."""

    prompt: str
    answers: tuple[str, ...]
    chat: Chat | None = None
    """The same question for a model with a chat template."""
    variables: dict[str, Any] = field(default_factory=dict)
    """For that template, such as the tools."""

    @property
    def answer(self) -> str:
        return self.answers[0]


Example = MultipleChoice | Question


def cell(record: Record, name: str) -> Any:
    column = find_column(record.values, name)
    if column is None:
        listed = list_columns(record.values)
        raise InputError(f"{record.place} has no '{name}', which this task needs. It has {listed}.")
    return record.values[column]


def text_cell(record: Record, name: str) -> str:
    if not (text := cell_text(cell(record, name))).strip():
        raise InputError(f"{record.place}: '{name}' is empty. Fill it in, or delete the row.")
    return text


def list_cell(record: Record, name: str) -> tuple[str, ...]:
    """A list, also as a spreadsheet's cell spells one. Anything else is a list of one."""
    value = cell(record, name)
    if isinstance(value, str) and value.startswith("["):
        value = parse_cell(value)
    if isinstance(value, dict) and "text" in value:
        value = value["text"]
    texts = tuple(map(cell_text, value if isinstance(value, list) else [value]))
    if not texts or not all(text.strip() for text in texts):
        raise InputError(f"{record.place}: '{name}' is empty, or has an empty entry. Fill it in.")
    return texts


def read_hellaswag(records: Sequence[Record]) -> list[MultipleChoice]:
    """HellaSwag, with the prompt and the cleaning that lm-eval has made the standard."""
    examples = []
    for record in records:
        topic, start, rest = (
            cell_text(cell(record, name)) for name in ("activity_label", "ctx_a", "ctx_b")
        )
        endings = tuple(map(_without_markup, list_cell(record, "endings")))
        label = text_cell(record, "label").strip().removesuffix(".0")
        if label not in map(str, range(len(endings))):
            raise InputError(
                f"{record.place}: 'label' is {label[:40]!r}. It must count the {len(endings)} "
                "endings from 0."
            )
        prompt = _without_markup(f"{topic}: {start} {rest.capitalize()}")
        examples.append(MultipleChoice(prompt, endings, int(label)))
    return examples


def _without_markup(text: str) -> str:
    return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")


def read_nq(records: Sequence[Record]) -> list[Question]:
    return [_short_question(record, "question") for record in records]


def read_simpleqa_wiki(records: Sequence[Record]) -> list[Question]:
    """The rows that cite English Wikipedia, or all the rows of a file that names no sources."""

    def is_wanted(record: Record) -> bool:
        columns = filter(None, (find_column(record.values, name) for name in ("urls", "metadata")))
        sources = [cell_text(record.values[column]) for column in columns]
        return not sources or any("en.wikipedia.org" in source for source in sources)

    return [_short_question(record, "problem") for record in records if is_wanted(record)]


def read_gsm8k(records: Sequence[Record]) -> list[Question]:
    """GSM8K, with lm-eval's prompt. A few-shot example shows the whole worked answer."""
    examples = []
    for record in records:
        question, answer = (text_cell(record, name) for name in ("question", "answer"))
        if last_number(final_answer(answer)) is None:
            raise InputError(f"{record.place}: 'answer' must end in a number, as in '#### 35'.")
        chat = [{"role": "user", "content": question}]
        examples.append(Question(f"Question: {question}\nAnswer:", (answer,), chat))
    return examples


def _short_question(record: Record, column: str) -> Question:
    question = text_cell(record, column).strip()
    mark = "" if question.endswith(("?", ".")) else "?"
    return Question(f"Q: {question}{mark}\nA:", list_cell(record, "answer"))
