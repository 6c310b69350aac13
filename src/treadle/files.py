"""Writing files so that a crash leaves the old content or the new, and reading them back."""

import hashlib
import json
import math
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from treadle.errors import InputError

MAX_JSON_BYTES = 1 << 30
PARTIAL_FILES = f".*.{'[0-9a-f]' * 8}.partial"
"""A glob for the scratch files that `atomic_file` leaves when it is killed."""


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` if the block succeeds."""
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield scratch
        sync(scratch)
        scratch.replace(path)
        sync(path.parent)
    finally:
        scratch.unlink(missing_ok=True)


def partial_folder(path: Path) -> Path:
    """Where the folder `path` is written before `publish_folder` gives it its name."""
    return path.with_name(f".{path.name}.partial")


def publish_folder(scratch: Path, path: Path) -> None:
    """Rename a finished folder to `path`, replacing what is there."""
    for entry in scratch.rglob("*"):
        sync(entry)
    sync(scratch)
    remove_folder(path)
    scratch.rename(path)
    sync(path.parent)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield an empty scratch folder that replaces `path` if the block succeeds."""
    scratch = partial_folder(path)
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        yield scratch
        publish_folder(scratch, path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """Delete a folder without ever leaving half of it under its name."""
    doomed = path.with_name(f".{path.name}.removed")
    with suppress(OSError):
        remove_tree(doomed)
    if path.is_symlink() or path.exists():
        path.rename(doomed)
        remove_tree(doomed)


def remove_tree(path: Path) -> None:
    """Of a link, only the link goes."""
    if path.is_symlink():
        path.unlink()
    else:
        shutil.rmtree(path)


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: a number that is not finite becomes null, and a path becomes text."""
    text = json.dumps(_finite(value), indent=indent, ensure_ascii=False, default=os.fspath)
    # A file's name need not be Unicode. JSON reads such an escape back as it was.
    return text.encode(errors="backslashreplace").decode()


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file."""
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_JSON_BYTES >> 20:,} MiB.")
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid JSON: {error}. Mend it, or copy it again."
        ) from error
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object.")
    return value


class NewerFormatError(InputError):
    """A stored file that only a later treadle can read."""


def read_manifest(path: Path, known_version: int) -> dict[str, Any]:
    """A JSON file of our own, refused if its format is newer than this program."""
    manifest = read_json(path)
    version = manifest.get("format_version")
    if not isinstance(version, int):
        raise InputError(f"{path} has no format_version, so treadle did not write it.")
    if version > known_version:
        raise NewerFormatError(
            f"{path} has format_version {version}, and this treadle reads up to "
            f"{known_version}. Upgrade treadle."
        )
    return manifest


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def json_sha256(value: Any) -> str:
    """A hash of a JSON value that ignores the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def seal(record: Mapping[str, Any]) -> dict[str, Any]:
    """The record with a checksum of itself. One that is intact stays as it is."""
    content = {key: value for key, value in record.items() if key != "sha256"}
    return content | {"sha256": json_sha256(content)}
