"""Files of token ids: Megatron pairs, `.npy` files with or without a header, and bare `.bin`."""

import hashlib
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from treadle.data.inputs import total_bytes
from treadle.data.memos import content_hash, remembered, stamps
from treadle.data.tokens.manifest import MANIFEST, PROGRESS, Manifest, find_manifest
from treadle.data.tokens.megatron import Index
from treadle.errors import InputError
from treadle.tables.formats import Format, is_stand_in

TOKEN_SUFFIXES = (".bin", ".idx", ".npy")
_HASHED_WHOLE_BYTES = 32 << 20
_SAMPLES, _SAMPLE_TOKENS = 3, 1 << 17
_SOURCE_SAMPLE_TOKENS = 1 << 23  # The more files share it, the less each gives.
_PROBES, _FEWEST_PROBES, _PROBE_TOKENS = 256, 8, 256


@dataclass(frozen=True)
class TokenFile:
    path: Path
    dtype: np.dtype[Any]
    offset: int
    """Bytes before the first token."""
    tokens: int
    vocab_size: int
    """Every id that is read is checked against it."""
    index: Index | None = None
    manifest: Manifest | None = None
    """That of its folder, if `prepare` wrote it."""

    @property
    def is_bare(self) -> bool:
        """Whether nothing in the file tells the type of its ids."""
        return self.index is None and self.offset == 0

    @cached_property
    def inode(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_dev, status.st_ino

    @cached_property
    def quick_hash(self) -> tuple[int, bytes]:
        """The length and the first tokens: equal for copies, and seldom for other files."""
        return self.tokens, self.read(0, min(self.tokens, 256)).tobytes()

    def read(self, start: int, end: int) -> NDArray[Any]:
        """The ids in [start, end), in one read."""
        size = self.dtype.itemsize
        with self.path.open("rb", buffering=0) as file:
            content = os.pread(file.fileno(), (end - start) * size, self.offset + start * size)
        if len(content) != (end - start) * size:
            raise InputError(f"{self.path} has shrunk since it was opened. Restore it.")
        ids = np.frombuffer(content, self.dtype)
        if len(ids) and (ids.max() >= self.vocab_size or ids.min() < 0):
            at = int(np.flatnonzero((ids >= self.vocab_size) | (ids < 0))[0])
            raise InputError(
                f"{self.path} holds the id {ids[at]} (token {start + at:,}), beyond the "
                f"vocabulary of {self.vocab_size:,}. Name the `tokenizer` that made the file"
                + (f", or its `dtype` if that is not {self.dtype.name}." if self.is_bare else ".")
            )
        return ids

    def samples(self, size: int = _SAMPLE_TOKENS) -> list[NDArray[Any]]:
        """Stretches from the start, the middle and the end, or all of a small file."""
        if self.tokens <= _SAMPLES * size:
            return [self.read(0, self.tokens)]
        room = self.tokens - size
        starts = (room * number // (_SAMPLES - 1) for number in range(_SAMPLES))
        return [self.read(start, start + size) for start in starts]


def holds_tokens(files: Sequence[Path]) -> bool:
    """Whether these are token files, with at most some notes and metadata beside them."""
    candidates = [path for path in files if path.suffix in TOKEN_SUFFIXES]
    if not candidates:
        return False
    if any(_is_paired(path) for path in candidates):
        return True
    return 2 * total_bytes(candidates) >= total_bytes(files)


def open_token_files(
    files: Sequence[Path], vocab_size: int | None, dtype: str | None = None, *, named: bool = False
) -> list[TokenFile]:
    """The token files among `files`; if they are `named` as such, under any extension."""
    known = [path for path in files if path.suffix in TOKEN_SUFFIXES] or (files if named else [])
    paths = dict.fromkeys(p.with_suffix(".bin") if p.suffix == ".idx" else p for p in known)
    manifests = {folder: _manifest(folder) for folder in {path.parent for path in paths}}
    sizes = {f / f"{s.name}.bin": s.tokens for f, m in manifests.items() if m for s in m.shards}
    for path in sizes:
        if not all(path.with_suffix(suffix).is_file() for suffix in (".bin", ".idx", ".keys")):
            raise InputError(f"{path.parent} lacks a file of {path.stem}. Prepare it again.")
    bare_type = np.dtype(dtype or ("<u2" if (vocab_size or 0) <= 1 << 16 else "<u4"))
    opened = [
        _open(
            path,
            bare_type,
            vocab_size or 1 << 31,
            manifests[path.parent] if path in sizes else None,
        )
        for path in paths
    ]
    for file in opened:
        if file.tokens != sizes.get(file.path, file.tokens):
            raise InputError(f"{file.path} has not the size in its {MANIFEST}. Prepare it again.")
        if dtype and not file.is_bare and file.dtype.itemsize != bare_type.itemsize:
            raise InputError(f"{file.path} says that it holds {file.dtype.name}. Drop `dtype`.")
        if not dtype and file.is_bare:
            _check_width(file)
    return [file for file in opened if file.tokens]


def content_digest(files: Sequence[TokenFile]) -> str:
    """A hash of small files, and of the sizes and samples of large ones. It checks the ids too.

    The checksums that `prepare` recorded cover the rest of its files.
    """
    whole = sum(file.tokens * file.dtype.itemsize for file in files) <= _HASHED_WHOLE_BYTES
    size = min(_SOURCE_SAMPLE_TOKENS // max(len(files), 1) + 1, _SAMPLE_TOKENS)
    manifests = {id(file.manifest): file.manifest for file in files if file.manifest}
    checksums = [shard.sha256 for manifest in manifests.values() for shard in manifest.shards]
    digest = hashlib.sha256("".join(checksums).encode())
    for file in files:
        digest.update(f"{file.tokens} {file.index and file.index.documents} ".encode())
        for ids in [file.read(0, file.tokens)] if whole else file.samples(size):
            digest.update(ids.data)
    return digest.hexdigest()


def closer_digests(
    files: Sequence[TokenFile], cache_dir: str | None, *, whole: bool
) -> dict[str, str]:
    """Hashes that notice more of an edit than `content_digest` does, where that only samples."""
    paths = [file.path for file in files]
    if total_bytes(paths) <= _HASHED_WHOLE_BYTES:
        return {}

    def probe() -> str:
        digest = hashlib.sha256()
        count = max(_PROBES // len(files), _FEWEST_PROBES)
        for file in files:
            room = max(file.tokens - _PROBE_TOKENS, 0)
            for start in (room * (2 * number + 1) // (2 * count) for number in range(count)):
                digest.update(file.read(start, min(start + _PROBE_TOKENS, file.tokens)).data)
        return digest.hexdigest()

    key = ["probes", stamps(paths), [file.dtype.str for file in files]]
    digests = {"samples": remembered(key, probe, cache_dir)}
    return digests | {"bytes": content_hash(paths, cache_dir)} if whole else digests


def _is_paired(path: Path) -> bool:
    return path.with_suffix(".bin").is_file() and path.with_suffix(".idx").is_file()


def _manifest(folder: Path) -> Manifest | None:
    manifest = find_manifest(folder)
    if manifest is None and (folder / PROGRESS).exists():
        raise InputError(f"{folder} is not fully prepared. Repeat its `treadle prepare` command.")
    return manifest


def _open(
    path: Path, dtype: np.dtype[Any], vocab_size: int, manifest: Manifest | None
) -> TokenFile:
    if not path.is_file():
        raise InputError(f"{path} is missing: an .idx file needs its .bin file beside it.")
    if is_stand_in(path):
        raise InputError(f"{path} is {Format.STAND_IN}. Fetch the file itself (`git lfs pull`).")
    size, offset, promised, index = path.stat().st_size, 0, 0, None
    if path.suffix == ".bin" and _is_paired(path):
        index = Index.open(path.with_suffix(".idx"))
        dtype, promised = index.dtype, index.tokens
    elif header := _npy_header(path):
        dtype, offset, promised = header
    tokens, rest = divmod(size - offset, dtype.itemsize)
    if rest or tokens < promised:
        raise InputError(f"{path} is cut short, or does not hold {dtype.name}. Copy it again.")
    return TokenFile(path, dtype, offset, tokens, vocab_size, index, manifest)


def _npy_header(path: Path) -> tuple[np.dtype[Any], int, int] | None:
    """The type, the header's size and the number of ids. OLMo's `.npy` files have no header."""
    with path.open("rb") as file:
        if file.read(len(npy.MAGIC_PREFIX)) != npy.MAGIC_PREFIX:
            return None
        first_version = file.read(2) == b"\x01\x00"
        read_header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
        try:
            shape, by_columns, dtype = read_header(file)
        except Exception as error:  # The header is Python, and fails with its parser's errors too.
            raise InputError(f"{path} has a damaged NumPy header. Copy it again.") from error
        if dtype.kind not in "iu" or (by_columns and len(shape) > 1):
            raise InputError(f"{path} holds {dtype} {shape}. Save whole numbers, row by row.")
        return dtype, file.tell(), math.prod(shape)


def _check_width(file: TokenFile) -> None:
    """Refuse the wrong `dtype`.

    Ids of 32 bits, read as 16, would pass for text in which every second token is 0.
    """
    ids = file.read(0, min(file.tokens, 4096))
    if len(ids) >= 64 and not ids[1::2].any() and ids[::2].astype(bool).mean() > 0.5:
        raise InputError(
            f"{file.path}, read as {file.dtype.name}, has 0 for every second id, so its ids are "
            "wider. Give the source's `dtype`."
        )
