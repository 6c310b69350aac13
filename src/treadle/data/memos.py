"""Small results that took reading or the network to find, kept in the cache."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

from treadle.cache import token_cache
from treadle.errors import InputError
from treadle.files import file_sha256, json_sha256, read_json, write_json

T = TypeVar("T")
_MOST_HASHED_IN_VAIN = 1 << 30


def remembered(key: Any, find: Callable[[], T], cache_dir: str | None) -> T:
    """What `find` gave for this key before, else what it gives now. Both are JSON values."""
    path = token_cache(cache_dir) / "memos" / f"{json_sha256(key)}.json"
    with suppress(InputError, KeyError):
        return cast("T", read_json(path)["value"])
    value = find()
    with suppress(OSError):  # A cache that cannot be written costs only time.
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, {"value": value})
    return value


def stamps(files: Sequence[Path]) -> list[tuple[str, int, int, int]]:
    """What any write to the files changes. No program can set the last of these times back."""
    statuses = ((str(path.absolute()), path.stat()) for path in files)
    return [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in statuses]


def version_of(files: Sequence[Path], cache_dir: str | None, *, partly_read: bool) -> Any:
    """A hash of the files' content, unless hashing is far more work than reading a part of them."""
    if partly_read and sum(path.stat().st_size for path in files) > _MOST_HASHED_IN_VAIN:
        return stamps(files)
    return content_hash(files, cache_dir)


def content_hash(files: Sequence[Path], cache_dir: str | None) -> str:
    """A hash of all their bytes. They are read again only after their sizes or times change."""

    def read() -> str:
        return hashlib.sha256("".join(map(file_sha256, files)).encode()).hexdigest()

    try:
        return remembered(["content", stamps(files)], read, cache_dir)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
