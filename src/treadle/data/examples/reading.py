"""The examples of one source, before any tokenizer sees them."""

import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from treadle.data.cache import cache_folder
from treadle.data.documents import TEXT_FIELDS
from treadle.data.examples import layouts
from treadle.data.examples.layouts import Chat, Layout, UnusableRow, check_columns, find_layout
from treadle.data.hub_datasets import pin, read_hub_records
from treadle.data.inputs import expand_paths
from treadle.data.tables.cells import cell_text, find_column
from treadle.data.tables.records import (
    SPREADSHEET_SUFFIXES,
    Place,
    Record,
    is_table,
    iter_records,
    table_suffix,
)
from treadle.errors import InputError
from treadle.files import atomic_file, json_sha256
from treadle.recipe.data import SourceSpec

_PEEKED_ROWS = 100


@dataclass(frozen=True, slots=True)
class Example:
    messages: Chat
    question: str
    """The first question, without its context, case and spacing."""
    place: Place


@dataclass(frozen=True)
class Reading:
    origin: str
    examples: list[Example] = field(default_factory=list)
    unusable: list[tuple[Place, str]] = field(default_factory=list)
    """Rows that give no example, each with the reason."""
    layouts: list[Layout] = field(default_factory=list)


def comparable(text: str) -> str:
    """Equal for texts that differ only in case, spacing or closing punctuation."""
    words = unicodedata.normalize("NFKC", text).casefold().split()
    return re.sub(r" ?[?.!。]{1,3}$", "", " ".join(words))


def holds_examples(spec: SourceSpec, cache_dir: str | None = None) -> bool:
    """Whether a source is questions or chats, rather than text or tokens."""
    if spec.kind != "auto" or spec.field:
        return spec.kind == "examples"
    if spec.names_columns:
        return True
    is_spreadsheet = False
    if spec.hub:
        if (copy := _local_copy(spec, cache_dir)) and copy.exists():
            return True
        records = _hub_records(spec)
    else:
        tables = [path for path in expand_paths(spec.paths) if is_table(path)]
        if not tables:
            return False
        is_spreadsheet = table_suffix(tables[0]) in SPREADSHEET_SUFFIXES
        records = _file_records(tables[0], spec)
    try:
        columns = _columns(list(islice(records, 1 if spec.hub else 3)))
    except InputError:
        return is_spreadsheet  # Whichever reader gets the file will report the fault.
    if find_layout(columns, spec):
        return True
    if find_column(columns, *TEXT_FIELDS):
        return False
    halves = (*layouts.QUESTION_COLUMNS, *layouts.ANSWER_COLUMNS)
    return is_spreadsheet or find_column(columns, *halves) is not None


def read_examples(spec: SourceSpec, cache_dir: str | None = None) -> Reading:
    if spec.hub:
        return _read_dataset(pin(spec), cache_dir)
    reading = Reading(", ".join(spec.paths))
    paths = expand_paths(spec.paths)
    for path in [path for path in paths if is_table(path)] or paths:
        _read_part(reading, str(path), _file_records(path, spec), spec)
        if len(reading.examples) == spec.limit:
            break
    return reading


def _read_dataset(spec: SourceSpec, cache_dir: str | None) -> Reading:
    """A hub dataset is streamed once, and its rows are kept for nodes without a network."""
    reading = Reading(spec.hub or "")
    copy = _local_copy(spec, cache_dir)
    if copy is None:
        _read_part(reading, reading.origin, _hub_records(spec), spec)
    elif copy.exists():
        rows = (record.values for record in iter_records(copy))
        _read_part(reading, reading.origin, _numbered(rows, spec), spec)
    else:
        copy.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(copy) as scratch, scratch.open("w", encoding="utf-8") as file:
            _read_part(reading, reading.origin, _copied(_hub_records(spec), file), spec)
    return reading


def _local_copy(spec: SourceSpec, cache_dir: str | None) -> Path | None:
    if spec.revision is None:  # Without a commit, nothing says that a copy is still right.
        return None
    key = json_sha256(spec.model_dump(exclude={"weight", "kind", "loss_on", "loop_drills"}))
    return cache_folder(cache_dir) / "examples" / f"{key}.jsonl"


def _copied(records: Iterator[Record], file: TextIO) -> Iterator[Record]:
    for record in records:
        file.write(json.dumps(record.values, default=cell_text) + "\n")
        yield record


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
        reading.examples.append(Example(chat, comparable(question), place))
        if layout not in reading.layouts:
            reading.layouts.append(layout)
        if len(reading.examples) == spec.limit:
            return


def _columns(records: Sequence[Record]) -> list[str]:
    return list(dict.fromkeys(column for record in records for column in record.values))


def _file_records(path: Path, spec: SourceSpec) -> Iterator[Record]:
    return iter_records(path, lambda cells: find_layout(cells, spec) is not None)


def _hub_records(spec: SourceSpec) -> Iterator[Record]:
    return _numbered(read_hub_records(spec), spec)


def _numbered(rows: Iterator[dict[str, Any]], spec: SourceSpec) -> Iterator[Record]:
    """From 0, as the hub's viewer counts."""
    return (Record(row, spec.hub or "", number) for number, row in enumerate(rows))
