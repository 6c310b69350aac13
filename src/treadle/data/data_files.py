"""A first look at each file of a source."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from pathlib import Path

from treadle.data.memos import remembered, stamps
from treadle.data.tokens.token_files import TOKEN_SUFFIXES
from treadle.errors import InputError
from treadle.tables.cells import text_column
from treadle.tables.formats import (
    TABLES,
    Format,
    ReadOptions,
    format_of,
    own_suffix,
    read_head,
)
from treadle.tables.records import first_records

_RULES = 2
"""Part of what the cache is asked for. Raise it when `_look_at` changes its answers."""
CORPUS_SUFFIXES = ("", ".txt", ".text", ".raw", ".gz", ".zst", ".zstd", ".bz2", ".xz", ".lz4")


class Doubt(StrEnum):
    """Why a file may be no data."""

    TABLE = auto()
    """It is JSON or CSV without a field of text, as trees of source code hold them too."""
    OBJECT = auto()
    """The same, of one JSON object."""
    SHARD = auto()
    """The same, under a name that the files of a corpus have."""
    RECIPE = auto()


@dataclass(frozen=True)
class DataFile:
    path: Path
    format: Format
    doubt: Doubt | None = None

    @property
    def is_table(self) -> bool:
        return self.format in TABLES

    @property
    def is_prose(self) -> bool:
        return self.format is Format.PROSE


def look_at(paths: Sequence[Path], options: ReadOptions, cache_dir: str | None) -> list[DataFile]:
    """It reads the start of each file, once while they are all unchanged."""
    key = ["survey", _RULES, stamps(paths), vars(options)]
    found = remembered(key, lambda: [_look_at(path, options) for path in paths], cache_dir)
    return [
        DataFile(path, Format(kind), Doubt(doubt) if doubt else None)
        for path, (kind, doubt) in zip(paths, found, strict=True)
    ]


def _look_at(path: Path, options: ReadOptions) -> tuple[Format, Doubt | None]:
    if path.suffix in (*TOKEN_SUFFIXES, ".keys"):  # Ids may begin as any format does.
        return Format.BINARY, None
    kind = format_of(path, options.encoding)
    if kind is Format.PROSE and path.suffix in (".yaml", ".yml"):
        head = read_head(path)
        if re.search(rb"^data:", head, re.M) and re.search(rb"\bsources:", head):
            return kind, Doubt.RECIPE
    if kind not in (Format.JSON, Format.DELIMITED) or path.suffix.lower() in (".jsonl", ".ndjson"):
        return kind, None
    is_shard = path.suffix.lower() in CORPUS_SUFFIXES or own_suffix(path) != path.suffix.lower()
    try:
        rows = first_records(path, lambda row: bool(text_column(row, options.field)), options)
    except InputError:
        return kind, Doubt.SHARD if is_shard else Doubt.TABLE
    if rows and text_column(rows[0].values, options.field):
        return kind, None
    if is_shard:
        return kind, Doubt.SHARD
    return kind, Doubt.OBJECT if kind is Format.JSON and len(rows) == 1 else Doubt.TABLE
