"""Raw text. A text file is one document, and so is each record of a JSONL or Parquet file."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from treadle.data.data_files import DataFile
from treadle.data.preparing.passages import Passage, cut_document
from treadle.data.survey import Survey
from treadle.errors import InputError
from treadle.tables.cells import TEXT_FIELDS as TEXT_FIELDS
from treadle.tables.cells import cell_text, list_columns, text_column
from treadle.tables.formats import DEFAULTS, ReadOptions
from treadle.tables.records import iter_records
from treadle.tables.remarks import remark
from treadle.tables.text_files import open_text

_BLOCK_CHARACTERS = 1 << 20
_MOST_FIELDS = 40
"""Past so many, further fields of a file go unnamed."""


class Document(NamedTuple):
    text: str
    record: dict[str, Any]
    """All its fields."""
    place: str


def text_files(found: Survey, *, told: bool = False) -> list[DataFile]:
    """The files of a source of raw text. Those that are not text are in it, and give nothing."""
    files, field = found.as_text(told=told).files, found.options.field
    if field and not any(file.is_table for file in files):
        # Otherwise a mistyped field would turn every table into plain text.
        for table in (file for file in found.files if file.is_table):
            next(_file_records(table.path, found.options), None)
        raise InputError(
            f"{files[0].path} is plain text, so it has no field '{field}'. Leave it out."
        )
    return files


def read_records(files: Sequence[DataFile], options: ReadOptions = DEFAULTS) -> Iterator[Document]:
    """Each record's text with all its fields. A text file gives one record for each passage."""
    for file in files:
        if file.is_table:
            yield from _file_records(file.path, options)
        elif file.is_prose:
            for passage in cut_document(_blocks(file.path, options.encoding)):
                record = {options.field or TEXT_FIELDS[0]: passage.text}
                yield Document(passage.text, record, str(file.path))


def read_passages(files: Sequence[DataFile], options: ReadOptions = DEFAULTS) -> Iterator[Passage]:
    for file in files:
        if file.is_table:
            seen: set[str] = set()
            for document in _file_records(file.path, options):
                if len(seen) < _MOST_FIELDS and not seen.issuperset(document.record):
                    name_other_fields(document.record, options.field)
                    seen.update(document.record)
                yield from cut_document([document.text])
        elif file.is_prose:
            yield from cut_document(_blocks(file.path, options.encoding))


def passages_of(texts: Iterable[str]) -> Iterator[Passage]:
    for text in texts:
        yield from cut_document([text])


def record_text(record: Mapping[str, Any], field: str | None) -> str:
    """A record's text. Raises ValueError, for the caller to say where."""
    key = field or TEXT_FIELDS[0]
    column = key if key in record else text_column(record, field)
    if column is None:
        raise ValueError(
            f"there is no field '{key}', only {list_columns(record)}. "
            "Name the one with the text (`field` in a recipe, or --field), or for examples those "
            "with the `question` and the `answer`."
        )
    value = record[column]
    if isinstance(value, list | dict):
        raise ValueError(f"'{column}' holds a {type(value).__name__}. Name a field of text.")
    return cell_text(value)


def name_other_fields(record: Mapping[str, Any], field: str | None) -> None:
    column = text_column(record, field)
    if others := [name for name in record if name != column]:
        remark(f"The text is the field '{column}'. Not read: {list_columns(others)}.")


def _file_records(path: Path, options: ReadOptions) -> Iterator[Document]:
    field = options.field
    for record in iter_records(path, lambda names: text_column(names, field) is not None, options):
        try:
            yield Document(record_text(record.values, field), record.values, str(record.place))
        except ValueError as error:
            raise InputError(f"{record.place}: {error}") from error


def _blocks(path: Path, encoding: str | None) -> Iterator[str]:
    damaged = 0
    # A few stray bytes are usual in a large corpus, and no reason to lose hours of work.
    with open_text(path, encoding, "replace") as file:
        while block := file.read(_BLOCK_CHARACTERS):
            damaged += block.count("\ufffd")
            yield block
    if damaged:
        remark(
            f"warning: {path} has {damaged:,} damaged characters, which are read as U+FFFD. If it "
            "is sound, name its `encoding`."
        )
