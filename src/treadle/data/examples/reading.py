"""The examples of one source, before any tokenizer sees them."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path

from treadle.data.examples import layouts
from treadle.data.examples.layouts import Chat, Layout, UnusableRow, check_columns, find_layout
from treadle.data.examples.tables import (
    TABLE_SUFFIXES,
    Record,
    find_column,
    iter_records,
    table_suffix,
)
from treadle.data.hub_datasets import pin, read_hub_records
from treadle.data.inputs import expand_paths
from treadle.errors import InputError
from treadle.recipe.data import SourceSpec

_PEEKED_ROWS = 100
_SPREADSHEETS = (".csv", ".tsv", ".tab", ".xlsx", ".xlsm", ".xls", ".ods")


@dataclass(frozen=True, slots=True)
class Place:
    """Where the user finds a row."""

    origin: str
    unit: str
    number: int

    def __str__(self) -> str:
        return f"{self.origin}, {self.unit} {self.number}"


@dataclass(frozen=True, slots=True)
class Example:
    messages: Chat
    question: str
    """The first question, without its context, case and spacing."""
    place: Place


@dataclass(frozen=True)
class Reading:
    origin: str
    revision: str | None = None
    examples: list[Example] = field(default_factory=list)
    unusable: list[tuple[Place, str]] = field(default_factory=list)
    """Rows that give no example, each with the reason."""
    layouts: list[Layout] = field(default_factory=list)


def comparable(text: str) -> str:
    """Equal for texts that differ only in case, spacing or closing punctuation."""
    words = unicodedata.normalize("NFKC", text).casefold().split()
    return re.sub(r" ?[?.!。]{1,3}$", "", " ".join(words))


def holds_examples(spec: SourceSpec) -> bool:
    """Whether a source is questions or chats, rather than text or tokens."""
    if spec.kind != "auto" or spec.field:
        return spec.kind == "examples"
    if spec.question or spec.answer or spec.context or spec.system:
        return True
    is_spreadsheet = False
    if spec.hub:
        records = _hub_records(spec)
    else:
        tables = [path for path in expand_paths(spec.paths) if _is_table(path)]
        if not tables:
            return False
        is_spreadsheet = table_suffix(tables[0]) in _SPREADSHEETS
        records = _file_records(tables[0], spec)
    try:
        columns = _columns(list(islice(records, 1 if spec.hub else 3)))
    except InputError:
        return is_spreadsheet  # Whichever reader gets the file will report the fault.
    if find_layout(columns, spec):
        return True
    if any(find_column(columns, name) for name in ("text", "content")):
        return False
    halves = (*layouts.QUESTION_COLUMNS, *layouts.ANSWER_COLUMNS)
    return is_spreadsheet or any(find_column(columns, name) for name in halves)


def read_examples(spec: SourceSpec) -> Reading:
    if spec.hub:
        spec = pin(spec)
        parts = [(spec.hub or "", _hub_records(spec))]
    else:
        paths = expand_paths(spec.paths)
        paths = [path for path in paths if _is_table(path)] or paths
        parts = [(str(path), _file_records(path, spec)) for path in paths]
    reading = Reading(spec.hub or ", ".join(spec.paths), spec.revision)
    for origin, records in parts:
        _read_part(reading, origin, records, spec)
        if len(reading.examples) == spec.limit:
            break
    return reading


def _read_part(reading: Reading, origin: str, records: Iterator[Record], spec: SourceSpec) -> None:
    first = list(islice(records, _PEEKED_ROWS))
    if not first:
        raise InputError(f"{origin} has no rows. It needs a header, then a question on each row.")
    check_columns(origin, _columns(first), spec)
    # JSON objects, and a dataset's configurations, need not all have the same keys.
    known: dict[tuple[str, ...], Layout | None] = {}
    for record in chain(first, records):
        columns = tuple(record.values)
        if columns not in known:
            known[columns] = find_layout(columns, spec)
        place = Place(record.origin, record.unit, record.number)
        try:
            if (layout := known[columns]) is None:
                raise UnusableRow("the question or the answer is missing")
            chat, question = layout.read(record.values)
        except UnusableRow as reason:
            reading.unusable.append((place, str(reason)))
            continue
        reading.examples.append(Example(chat, comparable(question), place))
        if layout not in reading.layouts:
            reading.layouts.append(layout)
        if len(reading.examples) == spec.limit:
            return


def _is_table(path: Path) -> bool:
    return table_suffix(path) in (*TABLE_SUFFIXES, *_SPREADSHEETS)


def _columns(records: Sequence[Record]) -> list[str]:
    return list(dict.fromkeys(column for record in records for column in record.values))


def _file_records(path: Path, spec: SourceSpec) -> Iterator[Record]:
    yield from iter_records(path, lambda cells: find_layout(cells, spec) is not None)


def _hub_records(spec: SourceSpec) -> Iterator[Record]:
    # `limit` counts usable examples, so it is applied here and not by the dataset's reader.
    rows = read_hub_records(spec.model_copy(update={"limit": None}))
    return (Record(row, spec.hub or "", number) for number, row in enumerate(rows))
