"""The examples of one source, before any tokenizer sees them."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path

from treadle.data.examples import layouts
from treadle.data.examples.example import Example, UnusableRow, UnwantedRow
from treadle.data.examples.layouts import Columns, check_columns, find_layout, has_pair
from treadle.data.examples.pairs import PairReader
from treadle.data.examples.prompts import PromptReader
from treadle.data.examples.row_reader import RowReader, holds_marks
from treadle.data.examples.values import is_blank, truth, without_nulls
from treadle.data.preparing.documents import TEXT_FIELDS
from treadle.data.source_records import first_columns, is_spreadsheet, source_tables
from treadle.errors import InputError
from treadle.recipe.data import SourceSpec
from treadle.tables.cells import cell_text, column_key, find_column
from treadle.tables.features import with_class_names
from treadle.tables.formats import Format, format_of
from treadle.tables.headers import HeaderTest
from treadle.tables.records import Record, RowLocation

_PEEKED_ROWS = 100
_TRAINING_SPLITS = {"train", "training"}
_HELD_OUT_SPLITS = {"test", "testing", "validation", "valid", "val", "dev", "eval"}


@dataclass(frozen=True)
class Reading:
    origin: str
    examples: list[Example] = field(default_factory=list)
    unusable: list[tuple[RowLocation, str]] = field(default_factory=list)
    """Rows that give no example, each with the reason."""
    unwanted: list[tuple[RowLocation, str]] = field(default_factory=list)
    """Rows that the file marks as not to be learned."""
    unused: Counter[str] = field(default_factory=Counter)
    """What the examples' rows also hold, and in how many of them."""
    layouts: list[Columns] = field(default_factory=list)


def holds_examples(spec: SourceSpec, cache_dir: str | None = None) -> bool:
    """Whether a source is questions, chats or pairs, rather than text or tokens."""
    if spec.kind != "auto" or spec.field:
        return spec.kind in ("examples", "pairs", "prompts")
    if spec.names_columns:
        return True
    columns = first_columns(spec, cache_dir, _header_test(spec))
    if find_layout(columns, spec):
        return True
    if find_column(columns, *TEXT_FIELDS):
        return False
    halves = (*layouts.QUESTION_COLUMNS, *layouts.ANSWER_COLUMNS)
    has_half = find_column(columns, *halves) is not None
    return has_half or has_pair(columns, spec) or is_spreadsheet(spec, cache_dir)


def holds_pairs(spec: SourceSpec, cache_dir: str | None = None) -> bool:
    """Whether examples have a chosen and a rejected answer, and no key asks for one answer."""
    if spec.kind == "pairs":
        return True
    is_header = partial(has_pair, spec=spec)
    return not spec.answer and is_header(first_columns(spec, cache_dir, is_header))


def read_examples(spec: SourceSpec, cache_dir: str | None = None) -> Reading:
    reading = Reading(spec.hub or ", ".join(spec.paths))
    for origin, records in source_tables(spec, cache_dir, _header_test(spec), notes_repeats=True):
        _read_part(reading, origin, records, spec)
        if len(reading.examples) == spec.limit:
            break
    return reading


def layout_finder(first: Sequence[Record], spec: SourceSpec) -> Callable[[Record], Columns | None]:
    """A function that finds each record's columns, in a table that begins with `first`."""

    @cache  # JSON objects, and a dataset's configurations, need not all have the same keys.
    def of_columns(columns: tuple[str, ...]) -> Columns | None:
        if (layout := find_layout(columns, spec)) is None:
            return None
        marks = (c for c in layout.marks if holds_marks(c, (r.values.get(c) for r in first)))
        return replace(layout, marks=tuple(marks))

    def of_record(record: Record) -> Columns | None:
        layout = of_columns(tuple(record.values))
        if layout and layout.chat and is_blank(record.values[layout.chat]):
            return of_columns(tuple(c for c in record.values if c != layout.chat)) or layout
        return layout

    return of_record


def _read_part(reading: Reading, origin: str, records: Iterator[Record], spec: SourceSpec) -> None:
    if spec.hub or format_of(Path(origin), spec.encoding) in (Format.PARQUET, Format.ARROW):
        records = _as_meant(records, spec)
    first = list(islice(records, _PEEKED_ROWS))
    if not first:
        raise InputError(f"{origin} has no rows. It needs a header, then a question on each row.")
    check_columns(origin, _columns(first), spec)
    layout_of = layout_finder(first, spec)
    for record in _of_one_split(chain(first, records), _columns(first), spec):
        _read_row(reading, record, layout_of(record), spec)
        if len(reading.examples) == spec.limit:
            return


def _of_one_split(
    records: Iterator[Record], columns: Sequence[str], spec: SourceSpec
) -> Iterator[Record]:
    """Refuses a table whose `split` column has held-out rows beside those to train on."""
    is_meant = spec.split == "all" or "+" in (spec.split or "")
    is_ignored = find_column(spec.ignore or (), "split")
    column = None if is_meant or is_ignored else find_column(columns, "split")
    seen: set[str] = set()
    for record in records:
        if column:
            seen.add(column_key(cell_text(record.values.get(column))))
            if seen & _TRAINING_SPLITS and (held_out := seen & _HELD_OUT_SPLITS):
                raise InputError(
                    f"{record.place}: the column '{column}' has both training and "
                    f"'{min(held_out)}' rows. Save each split as a file of its own, or use them "
                    "all with --ignore split (in a recipe, the source's `ignore` key)."
                )
        yield record


def _read_row(reading: Reading, record: Record, layout: Columns | None, spec: SourceSpec) -> None:
    if layout is None:
        parts = {"pairs": "chosen or the rejected answer", "prompts": "prompt"}
        missing = parts.get(spec.kind, "question or the answer")
        reading.unusable.append((record.place, f"the {missing} is missing"))
        return
    reader = {"pairs": PairReader, "prompts": PromptReader}.get(spec.kind, RowReader)
    row = reader(record, layout, spec)
    try:
        reading.examples.append(row.read())
    except UnusableRow as reason:
        rows = reading.unwanted if isinstance(reason, UnwantedRow) else reading.unusable
        rows.append((record.place, str(reason)))
        return
    reading.unused.update(row.unused())
    if layout not in reading.layouts:
        reading.layouts.append(layout)


def _as_meant(records: Iterator[Record], spec: SourceSpec) -> Iterator[Record]:
    """Typed records without the nulls that fill their objects, and with their classes by name."""
    layout_of = cache(lambda columns: find_layout(columns, spec))
    for record in records:
        values = {c: without_nulls(with_class_names(v)) for c, v in record.values.items()}
        layout = layout_of(tuple(values))
        # Where a class's name says neither yes nor no, its number may still be a mark.
        numbered = (c for c in (layout.marks if layout else ()) if truth(values[c]) is None)
        yield replace(record, values=values | {c: record.values[c] for c in numbered})


def _columns(records: Sequence[Record]) -> list[str]:
    return list(dict.fromkeys(column for record in records for column in record.values))


def _header_test(spec: SourceSpec) -> HeaderTest:
    return lambda cells: find_layout(cells, spec) is not None
