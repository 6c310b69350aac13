"""The layout of a folder that `prepare` wrote."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter, ValidationError

from treadle.data.memos import remembered, stamps
from treadle.errors import InputError
from treadle.files import file_sha256, read_json, read_manifest, write_json

FORMAT = 1
MANIFEST, PROGRESS, TOKENIZER = "manifest.json", ".progress", "tokenizer"


@dataclass(frozen=True)
class Shard:
    """NAME.bin, NAME.idx and NAME.keys."""

    name: str
    documents: int
    tokens: int
    text_bytes: int
    sha256: str
    """Of the `.bin` file."""


@dataclass(frozen=True)
class Manifest:
    tokenizer_fingerprint: str
    bos_id: int | None
    eos_id: int | None
    dtype: str
    inputs: str
    """A hash of the settings, and of the input files' content."""
    shards: list[Shard]
    remarks: list[str] | None = None
    """What the readers said. Without it, `inputs` is of the files' names, sizes and times."""

    def totals(self) -> dict[str, int]:
        keys = ("documents", "tokens", "text_bytes")
        return {key: sum(getattr(shard, key) for shard in self.shards) for key in keys}

    def write(self, folder: Path) -> None:
        write_json(folder / MANIFEST, {"format_version": FORMAT, **self.totals(), **asdict(self)})


_CHECKED = TypeAdapter(Manifest)


def find_manifest(folder: Path) -> Manifest | None:
    """The folder's manifest, or None unless `prepare` finished it."""
    path = folder / MANIFEST
    if not path.is_file() or "tokenizer_fingerprint" not in read_json(path):
        return None
    try:
        return _CHECKED.validate_python(read_manifest(path, FORMAT))
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise InputError(f"{path} is damaged at {key}. Prepare the folder again.") from error


def check_shards(folder: Path, shards: Iterable[Shard], cache_dir: str | None = None) -> None:
    """Compare the shards that were touched or copied after the manifest with their checksums."""
    written = (folder / MANIFEST).stat().st_mtime_ns
    for shard in shards:
        path = folder / f"{shard.name}.bin"
        if path.stat().st_ctime_ns >= written:
            key = ["sha256", stamps([path])]
            if remembered(key, partial(file_sha256, path), cache_dir) != shard.sha256:
                raise InputError(
                    f"{path} has changed since it was prepared. Restore it, or delete {folder} "
                    "and prepare it again."
                )


def write_keys(path: Path, keys: NDArray[np.uint64], lengths: NDArray[np.uint64]) -> None:
    """Three rows: the hashes of a shard's passages in rising order, their starts and lengths."""
    table = np.stack([keys, lengths.cumsum() - lengths, lengths])
    path.write_bytes(table[:, keys.argsort(kind="stable")].astype("<u8").tobytes())


def read_keys(path: Path) -> NDArray[Any]:
    size = path.stat().st_size
    if not size or size % 24:
        raise InputError(f"{path} is cut short. Copy or prepare it again.")
    return np.memmap(path, "<u8", "r").reshape(3, -1)
