"""The rule of every command that writes: replace only what treadle wrote and nobody has changed.

Beside each output lies a hidden record of its checksum. Before it starts work, a command refuses
a place that holds anything else. What turns up all the same, such as an edited report in a run's
own folder, is moved to `kept-N/` beside it, so that neither it nor the command's work is lost.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from treadle.console import note
from treadle.errors import InputError
from treadle.files import (
    NewerFormatError,
    atomic_file,
    atomic_folder,
    file_sha256,
    json_sha256,
    read_manifest,
    remove_folder,
    write_json,
)
from treadle.locks import name_lock

_FORMAT = 1
# Exports travel, so their records lie inside them: a file in a folder, or a GGUF file's early key.
EXPORT_MANIFEST, EXPORT_KEY, EXPORT_KEY_WITHIN = "treadle_export.json", "treadle.export", 1024


def require_replaceable(*paths: Path) -> None:
    """Refuse unless each path is new, empty or an unchanged output."""
    for path in paths:
        if not _is_replaceable(path):
            reason = "was changed since treadle wrote it" if _recorded(path) else "is in the way"
            raise InputError(f"{path} {reason}. Choose another place to write, or move it away.")


def require_free(folder: Path, patterns: Iterable[str], kind: str) -> None:
    """Refuse to make `folder` into a `kind` while it holds files under the names that one has."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Name a folder with --out.")
    for path in (path for pattern in patterns for path in folder.glob(pattern)):
        raise InputError(
            f"{folder} is not {kind}, and making it one would overwrite "
            f"{path.relative_to(folder)}. Choose another folder with --out."
        )


def is_manifest(path: Path, known_version: int, key: str) -> bool:
    """Whether `path` is a manifest of treadle's with this key, and no other file of that name."""
    try:
        return key in read_manifest(path, known_version)
    except NewerFormatError:
        raise
    except InputError:
        return False


def is_output(path: Path) -> bool:
    """Whether treadle wrote `path`, whatever has become of it since."""
    if path.suffix.lower() == ".gguf" and path.is_file():
        with path.open("rb") as file:
            return EXPORT_KEY.encode() in file.read(EXPORT_KEY_WITHIN)
    return _record_path(path).exists() or (path / EXPORT_MANIFEST).exists()


def is_unchanged(path: Path) -> bool:
    """Whether `path` is just as treadle wrote it there."""
    recorded = _recorded(path)
    return bool(recorded) and _checksum(path) in recorded


@contextmanager
def output_file(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` if the block succeeds."""
    with name_lock(path, wait=True), atomic_file(path) as scratch:
        yield scratch
        _make_way(path, _checksum(scratch))


@contextmanager
def output_folder(path: Path) -> Iterator[Path]:
    """Yield an empty scratch folder that becomes `path` if the block succeeds."""
    with name_lock(path, wait=True), atomic_folder(path) as scratch:
        yield scratch
        if path.is_file():
            set_aside(path)
        _make_way(path, _checksum(scratch))


def write_output(path: Path, text: str) -> None:
    with output_file(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def record_output(path: Path) -> None:
    """Record a file that treadle has just completed in place."""
    _write_record(path, [_checksum(path)])


def remove_output(path: Path) -> None:
    with name_lock(path, wait=True):
        if not _is_replaceable(path):
            set_aside(path)
        elif path.is_dir():
            remove_folder(path)
        else:
            path.unlink(missing_ok=True)
        _record_path(path).unlink(missing_ok=True)


def set_aside(path: Path) -> None:
    """Free the name `path`, keeping whatever has it."""
    if not os.path.lexists(path):
        return
    places = (path.parent / f"kept-{number}" / path.name for number in count(1))
    kept = next(p for p in places if not os.path.lexists(p) and not p.parent.is_file())
    kept.parent.mkdir(exist_ok=True)
    path.rename(kept)
    note(f"Moved {path} to {kept}, since it may hold your own work.")


def _make_way(path: Path, new: str | None) -> None:
    """The record names the old content and the new, so a kill leaves neither looking changed."""
    old = _checksum(path)
    if old in (new, *_recorded(path)) and old is not None:
        _write_record(path, [old, new])
        return
    if not _is_empty_file(path):
        set_aside(path)
    _write_record(path, [new])


def _is_replaceable(path: Path) -> bool:
    return not os.path.lexists(path) or _is_empty_file(path) or is_unchanged(path)


def _is_empty_file(path: Path) -> bool:
    return path.is_file() and path.stat().st_size == 0


def _checksum(path: Path) -> str | None:
    """None for what is neither a plain file nor a folder. treadle's outputs are never links."""
    if path.is_symlink():
        return None
    if path.is_dir():
        return json_sha256({entry.name: _checksum(entry) for entry in path.iterdir()})
    return file_sha256(path) if path.is_file() else None


def _record_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.treadle")


def _recorded(path: Path) -> list[str]:
    with suppress(InputError, KeyError, TypeError):  # A damaged record vouches for nothing.
        return list(read_manifest(_record_path(path), _FORMAT)["sha256"])
    return []


def _write_record(path: Path, checksums: list[str | None]) -> None:
    write_json(_record_path(path), {"format_version": _FORMAT, "sha256": checksums})
