"""Dividing raw text into parts that can be prepared apart, and parts into shards."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any

from treadle.data.data_files import DataFile
from treadle.data.hub_datasets import read_hub_texts
from treadle.data.inputs import expand_paths, file_stamps
from treadle.data.memos import version_of
from treadle.data.preparing.documents import passages_of, read_passages
from treadle.data.preparing.passages import Passage
from treadle.recipe.data import SourceSpec
from treadle.tables.formats import ReadOptions

SMALLEST_SHARD = 1 << 24
_LARGEST_SHARD = 1 << 27  # Keeps a document's length within the index's 31 bits.
_USUAL_SHARDS = 64
_PLAIN_TABLE = re.compile(r".*\.(csv|tsv|tab|json|jsonl|ndjson|parquet)(\.(gz|zst|bz2))?", re.I)


@dataclass(frozen=True)
class InputGroup:
    """Consecutive files, or a hub dataset."""

    name: str
    identity: Callable[[], Any]
    """Gives JSON that changes when the text does. It may read the files."""
    read: Callable[[], Iterator[Passage]]
    shard_characters: int
    limit: int | None
    files: Sequence[Path] = ()
    """Those that are read."""
    stamped: Callable[[int], Any] = lambda since: None
    """Gives the identity that a manifest without `remarks` has, if nothing changed `since`."""

    def passages(self) -> Iterator[Passage]:
        documents = 0
        for passage in self.read():
            yield passage
            documents += passage.closes
            if documents == self.limit:
                return

    def shards(self) -> Iterator[tuple[int, Iterator[Passage]]]:
        """Each shard's number and passages. Only a document too long for a shard spans two."""
        number = characters = 0

        def shard_of(passage: Passage) -> int:
            nonlocal number, characters
            if characters >= self.shard_characters * (1 if passage.opens else 2):
                number, characters = number + 1, 0
            characters += len(passage.text)
            return number

        return groupby(self.passages(), shard_of)


def file_parts(
    files: Sequence[DataFile], options: ReadOptions, limit: int | None, cache_dir: str | None = None
) -> list[InputGroup]:
    """The files in groups, which do not depend on how many processes share the work."""
    sizes = [file.path.stat().st_size for file in files]
    shard_size = 1 << (sum(sizes) // _USUAL_SHARDS).bit_length()
    shard_size = min(max(shard_size, SMALLEST_SHARD), _LARGEST_SHARD)
    groups: list[list[DataFile]] = [[]]
    filled = 0
    for file, size in zip(files, sizes, strict=True):
        if filled and filled + size > shard_size and limit is None:
            groups.append([])
            filled = 0
        groups[-1].append(file)
        filled += size
    return [_file_part(group, options, limit, shard_size, cache_dir) for group in groups]


def _file_part(
    files: Sequence[DataFile],
    options: ReadOptions,
    limit: int | None,
    shard_size: int,
    cache_dir: str | None,
) -> InputGroup:
    paths = [file.path for file in files]

    @cache
    def identity() -> Any:
        formats = [file.format.name for file in files]
        return [
            version_of(paths, cache_dir, partly_read=bool(limit)),
            formats,
            vars(options),
            limit,
            shard_size,
        ]

    def stamped(since: int) -> Any:
        """Such manifests were made by reading each file as its last suffix said."""
        for file in files:
            is_packed_anew = file.path.suffix in (".xz", ".zstd", ".lz4")
            if is_packed_anew or (file.is_table and not _PLAIN_TABLE.fullmatch(file.path.name)):
                return None
        if options.encoding or any(path.stat().st_ctime_ns > since for path in paths):
            return None
        return [file_stamps(paths), options.field, limit, shard_size]

    name = f"{paths[0]} and {len(paths) - 1:,} more" if paths[1:] else str(paths[0])
    read = partial(read_passages, files, options)
    readable = [file.path for file in files if file.is_table or file.is_prose]
    return InputGroup(name, identity, read, shard_size, limit, readable, stamped)


def hub_part(spec: SourceSpec, cache_dir: str | None) -> InputGroup:
    """The dataset of a pinned `spec`."""
    assert spec.hub is not None
    version: Any = spec.revision
    if version is None:  # The names of a local dataset's files decide their splits.
        paths = expand_paths([spec.hub])
        version = [
            list(map(str, paths)),
            version_of(paths, cache_dir, partly_read=bool(spec.limit)),
        ]
    identity = [spec.hub, version, spec.config, spec.split or "train", spec.field, spec.limit]
    return InputGroup(
        spec.hub,
        lambda: identity,
        lambda: passages_of(read_hub_texts(spec, cache_dir)),
        _LARGEST_SHARD,
        spec.limit,
    )
