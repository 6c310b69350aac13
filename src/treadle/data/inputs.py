"""From the files, folders and globs that a user names to a list of files."""

import glob
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from treadle.errors import InputError

Inputs = Iterable[str | os.PathLike[str]]

_CLUTTER = ("__pycache__", "__MACOSX", "Thumbs.db", "desktop.ini")


def expand_paths(inputs: Inputs, *, outside: Path | None = None) -> list[Path]:
    """Each file once: the inputs in their order, and a folder's or glob's files by name.

    Hidden files are left out unless they are named, and so is the subfolder `outside`.
    """
    skipped = {outside.resolve()} if outside else set()
    files: dict[Path, Path] = {}
    for name in inputs:
        path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises on `~$faq.xlsx`.)
        if path.resolve() in skipped:
            raise InputError(f"{path} is both read and written. Choose another output folder.")
        matches = _matches(path)
        if skipped.isdisjoint(path.resolve().parents):
            matches = [match for match in matches if skipped.isdisjoint(match.resolve().parents)]
        found = [file for match in matches for file in _walk(match, set(skipped))]
        if not found:
            problem = "holds no files" if path.exists() else "matches no file"
            raise InputError(f"{path} {problem}. Give a file, a folder or a glob.")
        for file in found:
            files.setdefault(file.resolve(), file)
    return list(files.values())


def file_stamps(files: Iterable[Path]) -> list[tuple[str, int, int]]:
    """What tells, without reading them, that files are the ones seen before."""
    return [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files]


def total_bytes(files: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in files)


def _matches(path: Path) -> list[Path]:
    index = Path(f"{path}.idx")  # Megatron names a pair of files by their common prefix.
    if path.exists() or index.exists():
        return [path if path.exists() else index]
    # The folders that exist are literal, even if their names hold brackets.
    root = next(parent for parent in path.parents if parent.is_dir())
    pattern = str(path.relative_to(root))
    return sorted(root / name for name in glob.glob(pattern, root_dir=root, recursive=True))  # noqa: PTH207


def _walk(path: Path, seen: set[Path]) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif not path.exists():
        raise InputError(f"{path} is a link to a file that does not exist. Mend or remove it.")
    elif path.is_dir() and path.resolve() not in seen:
        seen.add(path.resolve())
        for entry in sorted(path.iterdir()):
            if not entry.name.startswith((".", "~$")) and entry.name not in _CLUTTER:
                yield from _walk(entry, seen)
