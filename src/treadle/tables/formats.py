"""What a file holds, by its first bytes and by its name."""

import json
import mimetypes
import re
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Self

from treadle.decoding import guess_encoding
from treadle.recipe.data import SourceSpec
from treadle.tables.text_files import open_bytes

_HEAD_BYTES = 1 << 16


class Format(StrEnum):
    """A kind of file. The values are what messages call it."""

    PROSE = "plain text"
    JSON = "JSON"
    DELIMITED = "CSV"
    WORKBOOK = "xlsx"
    PARQUET = "Parquet"
    ARROW = "Arrow"
    OTHER_SPREADSHEET = "a spreadsheet of another format than xlsx"
    FOREIGN = "an archive, or a format that treadle does not read"
    STAND_IN = "a placeholder for a file that has not been downloaded"
    MEDIA = "a picture, sound or font"
    BINARY = "not text"


TABLES = (Format.JSON, Format.DELIMITED, Format.WORKBOOK, Format.PARQUET, Format.ARROW)
SPREADSHEETS = (Format.DELIMITED, Format.WORKBOOK)

_SUFFIXES = {
    f".{suffix}": kind
    for kind, suffixes in {
        Format.DELIMITED: "csv tsv tab",
        Format.JSON: "json jsonl ndjson jsonlines",
        Format.WORKBOOK: "xlsx xlsm",
        Format.PARQUET: "parquet",
        Format.ARROW: "arrow feather",
        Format.OTHER_SPREADSHEET: "xls xlsb ods numbers",
        Format.FOREIGN: "tfrecord tfrecords array_record riegeli mds avro orc lance h5 msgpack br",
        Format.STAND_IN: "dvc gdoc gsheet icloud crdownload incomplete aria2 part",
    }.items()
    for suffix in suffixes.split()
}
TABLE_SUFFIXES = tuple(suffix for suffix, kind in _SUFFIXES.items() if kind in TABLES)
# What compressors and the writers of shards put after a file's own suffix.
_TAIL = re.compile(
    r"(\.(gz|gzip|zst|zstd|bz2|xz|lzma|lz4|bak|a[a-z])|[._-](part|shard)?[_-]?\d+([_-]of[_-]\d+)?)$"
)
_STARTS = {
    Format.STAND_IN: rb"version https://git-lfs\.|# xet version |\S*annex/objects/\S+\s*\Z"
    rb"|(\.\./)+blobs/[0-9a-f]{40,64}\s*\Z",
    Format.PARQUET: rb"PAR1\x15",
    Format.ARROW: rb"ARROW1\0\0|\xff\xff\xff\xff...\0",
    Format.FOREIGN: rb"PK\x03\x04|\xd0\xcf\x11\xe0|%PDF|7z\xbc\xaf|Rar!\x1a|.{257}ustar[\0 ]"
    rb"|WARC/\d|SQLite format 3\0|\{\\rtf|\x80[\x02-\x05][\x95\]}(]",
}


@dataclass(frozen=True)
class ReadOptions:
    """The keys of a source that say how its files are read."""

    field: str | None = None
    encoding: str | None = None
    sheet: str | None = None

    @classmethod
    def of(cls, spec: SourceSpec) -> Self:
        return cls(spec.field, spec.encoding, spec.sheet)


DEFAULTS = ReadOptions()


def own_suffix(path: Path) -> str:
    """The suffix that tells the format: `.jsonl` for `a.JSONL-00001-of-00008.gz`."""
    name = path.name.lower()
    while (tail := _TAIL.search(name)) and tail.start():
        name = name[: tail.start()]
    return Path(name).suffix


def format_of(path: Path, encoding: str | None = None) -> Format:
    head = read_head(path)
    named = _SUFFIXES.get(own_suffix(path))
    found = next((kind for kind, start in _STARTS.items() if re.match(start, head, re.S)), None)
    if (found is Format.STAND_IN or 0 in head) and _is_named_as_media(path):
        return Format.MEDIA
    if found is Format.FOREIGN and named in (Format.WORKBOOK, Format.OTHER_SPREADSHEET):
        return named
    if known := found or named:
        return known
    if 0 in head[:4096]:
        if encoding is None or "\0" in head[:4096].decode(encoding, "ignore"):
            encoding = guess_encoding(head[:4096])
        if encoding is None:
            return Format.BINARY
    text = head.decode(encoding or "utf-8", "replace").lstrip("\ufeff \t\r\n")
    return Format.JSON if _is_json(text, is_whole=len(head) < _HEAD_BYTES) else Format.PROSE


def is_stand_in(path: Path) -> bool:
    """Whether a file only points to its content, as those of Git LFS do."""
    return path.stat().st_size < 1024 and bool(
        re.match(_STARTS[Format.STAND_IN], path.read_bytes())
    )


def read_head(path: Path) -> bytes:
    with open_bytes(path) as file:
        return file.read(_HEAD_BYTES)


def _is_named_as_media(path: Path) -> bool:
    kind = mimetypes.guess_type(path.name)[0] or ""
    return kind.startswith(("image/", "audio/", "video/", "font/")) or path.suffix == ".webp"


def _is_json(text: str, *, is_whole: bool) -> bool:
    """Whether this is the start of an array of objects, or most of its first lines are objects."""
    lines = [line for line in text.split("\n")[: None if is_whole else -1] if line.strip()][:9]
    if re.match(r'\[\s*\{\s*"[^"\n]*"\s*:', text) or (not lines and text.startswith('{"')):
        return True
    return 2 * sum(map(_is_object, lines)) > len(lines)


def _is_object(line: str) -> bool:
    try:
        return line.lstrip().startswith("{") and bool(json.loads(line, strict=False))
    except (ValueError, RecursionError):
        return False
