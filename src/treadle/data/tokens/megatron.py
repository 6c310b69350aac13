"""The `.idx` file that describes a Megatron `.bin` file of tokens."""

import mmap
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from treadle.errors import InputError

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, type, sequences, documents + 1.
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def token_type(vocab_size: int) -> np.dtype[Any]:
    """The narrowest of Megatron's usual types that holds every id. It has no unsigned 32 bits."""
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<i4")


def write_index(path: Path, lengths: Sequence[int], dtype: np.dtype[Any]) -> None:
    """Describe documents of these lengths, each as one sequence."""
    code = next(code for code, name in _TYPES.items() if dtype == name)
    sizes = np.array(lengths, "<i8")
    with path.open("wb") as file:
        file.write(_HEADER.pack(_MAGIC, 1, code, len(sizes), len(sizes) + 1))
        file.write(sizes.astype("<i4").data)
        file.write(((sizes.cumsum() - sizes) * dtype.itemsize).data)
        file.write(np.arange(len(sizes) + 1, dtype="<i8").data)


@dataclass(frozen=True)
class Index:
    """A Megatron `.idx` file. It is bisected, so its size costs neither time nor memory."""

    path: Path
    dtype: np.dtype[Any]
    sequences: int
    documents: int
    tokens: int
    """Where the last sequence ends."""

    @classmethod
    def open(cls, path: Path) -> Self:
        with path.open("rb", buffering=0) as file:
            header = file.read(_HEADER.size).ljust(_HEADER.size, b"\0")
            magic, version, code, sequences, bounds = _HEADER.unpack(header)
            if magic != _MAGIC or version != 1 or code not in _TYPES:
                raise InputError(f"{path} is not a Megatron index (version 1) of whole numbers.")
            if path.stat().st_size < _HEADER.size + 12 * sequences + 8 * bounds:
                raise InputError(f"{path} is cut short. Copy or prepare it again.")
            dtype, tokens = np.dtype(_TYPES[code]), 0
            if sequences:
                file.seek(_HEADER.size + 4 * sequences - 4)
                tokens = int.from_bytes(file.read(4), "little")
                file.seek(_HEADER.size + 12 * sequences - 8)
                tokens += int.from_bytes(file.read(8), "little") // dtype.itemsize
        return cls(path, dtype, sequences, max(bounds - 1, 0), tokens)

    def document_start(self, document: int) -> int:
        """The position of a document's first token; past the last document, the end."""
        with self._tables() as (offsets, bounds):
            sequence = bounds[document] if document < self.documents else self.sequences
            if sequence >= self.sequences:
                return self.tokens
            return offsets[sequence] // self.dtype.itemsize

    def document_starts(self, start: int, end: int) -> list[int]:
        """The positions in [start, end) at which a document begins."""
        size = self.dtype.itemsize
        with self._tables() as (offsets, bounds):
            first = max(bisect_right(offsets, start * size) - 1, 0)
            last = bisect_left(offsets, end * size, lo=first)
            sequences = bounds[bisect_left(bounds, first) : bisect_left(bounds, last)].tolist()
            starts = [offsets[at] // size for at in sequences if offsets[at] >= start * size]
            if max(starts, default=start) >= max(end, start + 1):
                raise IndexError
            return starts

    @contextmanager
    def _tables(self) -> Iterator[tuple[memoryview, memoryview]]:
        """The sequences' byte offsets, and each document's first sequence.

        The tables are not aligned, so numpy would copy all of one to search it.
        """
        first, second = (_HEADER.size + width * self.sequences for width in (4, 12))
        with (
            self.path.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped,
            memoryview(mapped)[first:second].cast("q") as offsets,
            memoryview(mapped)[second : second + 8 * self.documents].cast("q") as bounds,
        ):
            mapped.madvise(mmap.MADV_RANDOM)
            try:
                yield offsets, bounds
            except IndexError:
                raise InputError(f"{self.path} is damaged. Copy or prepare it again.") from None
