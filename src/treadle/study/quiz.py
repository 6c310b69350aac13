"""The questions that recall is scored on, with and without their passages."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from treadle.data.source_records import source_tables
from treadle.errors import InputError
from treadle.evals.examples import Example, Question
from treadle.evals.own_files import is_header, read_own_file
from treadle.files import to_json
from treadle.ownership import write_output
from treadle.recipe.data import SourceSpec
from treadle.study.material import Material
from treadle.study.methods import QUIZ
from treadle.study.passages import Passages
from treadle.tables.cells import column_key
from treadle.tables.records import Record

_GIVEAWAYS = ("context", "passage")


def read_quiz(path: Path) -> list[Example]:
    """As `eval` reads it, less any column of passages: recall is from memory."""

    def closed_book(record: Record) -> Record:
        kept = {k: v for k, v in record.values.items() if column_key(k) not in _GIVEAWAYS}
        return replace(record, values=kept)

    records = [closed_book(record) for record in _records(path)]
    if not (examples := list[Example](read_own_file(records) if records else [])):
        raise InputError(f"{path} has no questions. It needs the columns 'question' and 'answer'.")
    return examples


def is_model_written(path: Path) -> bool:
    """A study's own questions keep their label when they are another study's `--quiz`."""
    return any(record.values.get("written_by") == "model" for record in _records(path))


def _records(path: Path) -> Iterator[Record]:
    for _, records in source_tables(SourceSpec(path=str(path)), None, is_header):
        yield from records


def write_quiz(material: Material, path: Path) -> list[Example]:
    """The writer's own questions, from requests that give no material."""
    rows = [
        {"question": q, "answer": a, "document": passage.document, "written_by": "model"}
        for passage, course in material.courses(QUIZ)
        for q, a in course.questions.items()
    ]
    write_output(path, "".join(to_json(row) + "\n" for row in rows))
    return read_quiz(path) if rows else []


def with_passages(quiz: Sequence[Example], passages: Passages) -> list[Example]:
    """Each question after the passage that best matches it and its answer."""
    closest = passages.closest(f"{question_text(one)} {one.answer}" for one in quiz)
    opened: list[Example] = []
    for one, passage in zip(quiz, closest, strict=True):
        text = passage.named(passage.text)
        one = replace(one, prompt=f"{text}\n\n{one.prompt}")
        if isinstance(one, Question) and one.chat:
            *earlier, last = one.chat
            one = replace(one, chat=[*earlier, {**last, "content": f"{text}\n\n{last['content']}"}])
        opened.append(one)
    return opened


def question_text(example: Example) -> str:
    return example.prompt.removeprefix("Question:").removesuffix("Answer:").strip()
