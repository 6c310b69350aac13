"""Dividing raw text into parts that can be prepared apart, and parts into shards."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from treadle.data.documents import check_field_applies, passages_of, read_passages
from treadle.data.hub_datasets import read_hub_texts
from treadle.data.inputs import expand_paths, file_stamps
from treadle.data.passages import Passage
from treadle.recipe.data import SourceSpec

SMALLEST_SHARD = 1 << 24
_LARGEST_SHARD = 1 << 27  # Keeps a document's length within the index's 31 bits.
_USUAL_SHARDS = 64


@dataclass(frozen=True)
class Part:
    """Consecutive files, or a hub dataset."""

    name: str
    identity: Any
    """JSON that changes when the text may have."""
    read: Callable[[], Iterator[Passage]]
    shard_characters: int
    limit: int | None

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


def file_parts(files: Sequence[Path], field: str | None, limit: int | None) -> list[Part]:
    """The division depends on the files alone, and not on how many processes share the work."""
    check_field_applies(files, field)
    sizes = [path.stat().st_size for path in files]
    shard_size = 1 << (sum(sizes) // _USUAL_SHARDS).bit_length()
    shard_size = min(max(shard_size, SMALLEST_SHARD), _LARGEST_SHARD)
    groups: list[list[Path]] = [[]]
    filled = 0
    for path, size in zip(files, sizes, strict=True):
        if filled and filled + size > shard_size and limit is None:
            groups.append([])
            filled = 0
        groups[-1].append(path)
        filled += size
    return [
        Part(
            f"{group[0]} and {len(group) - 1:,} more" if group[1:] else str(group[0]),
            [file_stamps(group), field, limit, shard_size],
            partial(read_passages, group, field, among_others=len(files) > 1),
            shard_size,
            limit,
        )
        for group in groups
    ]


def hub_part(spec: SourceSpec, cache_dir: str | None) -> Part:
    """The dataset of a pinned `spec`."""
    assert spec.hub is not None
    version = spec.revision or file_stamps(expand_paths([spec.hub]))
    identity = [spec.hub, version, spec.config, spec.split or "train", spec.field, spec.limit]
    if spec.config == "all":
        identity.append("each record once")
    return Part(
        spec.hub,
        identity,
        lambda: passages_of(read_hub_texts(spec, cache_dir)),
        _LARGEST_SHARD,
        spec.limit,
    )
