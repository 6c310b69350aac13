"""Raw text. A text file is one document, and so is each record of a JSONL or Parquet file."""

import codecs
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

from treadle.console import warn
from treadle.data.inputs import Inputs, expand_paths
from treadle.data.passages import Passage, cut_document
from treadle.data.tables.cells import cell_text, find_column, list_columns
from treadle.data.tables.records import TABLE_SUFFIXES, iter_records, table_suffix
from treadle.data.text_files import COMPRESSED_SUFFIXES, open_text
from treadle.errors import InputError

TEXT_FIELDS = ("text", "content")
_BLOCK_CHARACTERS = 1 << 20


class Document(NamedTuple):
    text: str
    record: dict[str, Any]
    """All its fields."""
    place: str


def read_records(inputs: Inputs, field: str | None = None) -> Iterator[Document]:
    """Each record's text with all its fields. A text file gives one record for each passage."""
    files = expand_paths(inputs)
    for path in files:
        if _holds_records(path, field, among_others=len(files) > 1):
            yield from _file_records(path, field)
        else:
            for passage in _text_passages(path, among_others=len(files) > 1):
                yield Document(passage.text, {field or TEXT_FIELDS[0]: passage.text}, str(path))


def read_passages(
    files: Sequence[Path], field: str | None = None, *, among_others: bool = False
) -> Iterator[Passage]:
    """The passages of `files`. Of several files, those that are not text are skipped."""
    among_others = among_others or len(files) > 1
    for path in files:
        if _holds_records(path, field, among_others):
            yield from passages_of(document.text for document in _file_records(path, field))
        else:
            yield from _text_passages(path, among_others)


def passages_of(texts: Iterable[str]) -> Iterator[Passage]:
    for text in texts:
        yield from cut_document([text])


def check_field_applies(files: Sequence[Path], field: str | None) -> None:
    if not field:
        return
    tables = [path for path in files if table_suffix(path) in TABLE_SUFFIXES]
    if not tables:
        raise InputError(f"{files[0]} is plain text, so it has no field '{field}'. Leave it out.")
    # Otherwise a mistyped field would turn every such table into plain text.
    if all(_may_be_source(path) and not _has_text(path, field) for path in tables):
        next(_file_records(tables[0], field), None)


def record_text(record: Mapping[str, Any], field: str | None) -> str:
    """A record's text. Raises ValueError, for the caller to say where."""
    key = field or TEXT_FIELDS[0]
    column = key if key in record else _text_column(record, field)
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


def _text_column(columns: Iterable[str], field: str | None) -> str | None:
    return find_column(columns, *([field] if field else TEXT_FIELDS))


def _file_records(path: Path, field: str | None) -> Iterator[Document]:
    for record in iter_records(path, lambda names: _text_column(names, field) is not None):
        try:
            yield Document(record_text(record.values, field), record.values, str(record.place))
        except ValueError as error:
            raise InputError(f"{record.place}: {error}") from error


def _holds_records(path: Path, field: str | None, among_others: bool) -> bool:
    if among_others and _may_be_source(path) and not _has_text(path, field):
        warn(f"{path} has no field '{field or TEXT_FIELDS[0]}', and is read as plain text.")
        return False
    return table_suffix(path) in TABLE_SUFFIXES


def _may_be_source(path: Path) -> bool:
    """Whether trees of source code hold such files too."""
    return path.suffix.lower() in (".json", ".csv", ".tsv", ".tab")


def _has_text(path: Path, field: str | None) -> bool:
    with suppress(InputError):
        return next(_file_records(path, field), None) is not None
    return False


def _text_passages(path: Path, among_others: bool) -> Iterator[Passage]:
    if not _is_binary(path):
        yield from cut_document(_blocks(path))
    elif among_others:
        warn(f"{path} is not text, and is skipped.")
    else:
        raise InputError(f"{path} is not text. Give text, JSONL or Parquet files.")


def _is_binary(path: Path) -> bool:
    try:
        if path.suffix.lower() in COMPRESSED_SUFFIXES:
            import pyarrow

            file = pyarrow.input_stream(str(path))
        else:
            file = path.open("rb")
        with file:
            head: bytes = file.read(4096)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return False
    odd = head.count(0) + head.decode("utf-8", "replace").count("\ufffd")
    return head.startswith(b"%PDF") or (0 in head and odd > len(head) // 20)


def _blocks(path: Path) -> Iterator[str]:
    damaged = 0
    with open_text(path) as file:
        # A few stray bytes are usual in a large corpus, and no reason to lose hours of work.
        cast("io.TextIOWrapper", file).reconfigure(errors="replace")
        while block := file.read(_BLOCK_CHARACTERS):
            damaged += block.count("\ufffd")
            yield block
    if damaged:
        warn(f"{path} has {damaged:,} damaged characters, which are read as U+FFFD.")
