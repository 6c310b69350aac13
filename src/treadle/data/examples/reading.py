"""The examples of one source, before any tokenizer sees them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice

from treadle.data.documents import TEXT_FIELDS
from treadle.data.examples import layouts
from treadle.data.examples.layouts import Chat, Layout, UnusableRow, check_columns, find_layout
from treadle.data.source_records import first_columns, is_spreadsheet, source_tables
from treadle.data.tables.cells import find_column
from treadle.data.tables.headers import HeaderTest
from treadle.data.tables.records import Place, Record
from treadle.errors import InputError
from treadle.recipe.data import SourceSpec

_PEEKED_ROWS = 100


@dataclass(frozen=True, slots=True)
class Example:
    messages: Chat
    question: str
    """The first question, without its context."""
    place: Place


@dataclass(frozen=True)
class Reading:
    origin: str
    examples: list[Example] = field(default_factory=list)
    unusable: list[tuple[Place, str]] = field(default_factory=list)
    """Rows that give no example, each with the reason."""
    layouts: list[Layout] = field(default_factory=list)


def holds_examples(spec: SourceSpec, cache_dir: str | None = None) -> bool:
    """Whether a source is questions or chats, rather than text or tokens."""
    if spec.kind != "auto" or spec.field:
        return spec.kind == "examples"
    if spec.names_columns:
        return True
    columns = first_columns(spec, cache_dir, _header_test(spec))
    if find_layout(columns, spec):
        return True
    if find_column(columns, *TEXT_FIELDS):
        return False
    halves = (*layouts.QUESTION_COLUMNS, *layouts.ANSWER_COLUMNS)
    return is_spreadsheet(spec) or find_column(columns, *halves) is not None


def read_examples(spec: SourceSpec, cache_dir: str | None = None) -> Reading:
    reading = Reading(spec.hub or ", ".join(spec.paths))
    for origin, records in source_tables(spec, cache_dir, _header_test(spec)):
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
        place = record.place
        try:
            if (layout := known[columns]) is None:
                raise UnusableRow("the question or the answer is missing")
            chat, question = layout.read(record.values)
        except UnusableRow as reason:
            reading.unusable.append((place, str(reason)))
            continue
        reading.examples.append(Example(chat, question, place))
        if layout not in reading.layouts:
            reading.layouts.append(layout)
        if len(reading.examples) == spec.limit:
            return


def _columns(records: Sequence[Record]) -> list[str]:
    return list(dict.fromkeys(column for record in records for column in record.values))


def _header_test(spec: SourceSpec) -> HeaderTest:
    return lambda cells: find_layout(cells, spec) is not None
