"""From the files, folders and globs that a user names to a list of files."""

import glob
import os
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from treadle.errors import InputError
from treadle.locks import LOCK_NAME
from treadle.ownership import is_manifest, is_output
from treadle.run_folder import RunFolder

Inputs = Iterable[str | os.PathLike[str]]

_CLUTTER = ("__pycache__", "__MACOSX", "Thumbs.db", "desktop.ini")
_RESULTS = "written by treadle"
_RESULT_FOLDERS = {
    "job.json": "job.sbatch",
    "campaign.json": "code",
    "training.json": "tokenizer.json",
    "study.json": "requests",
}
"""The manifest of a Slurm job, campaign, search, tokenizer or study, and what lies by it."""


def expand_paths(
    inputs: Inputs, *, outside: Path | None = None, left_out: dict[Path, str] | None = None
) -> list[Path]:
    """Each file once: the inputs in their order, and a folder's or glob's files by name.

    Hidden files and treadle's own results are left out unless they are named, and so is the
    subfolder `outside`. The first two are entered in `left_out`, with the reason.
    """
    left_out = {} if left_out is None else left_out
    skipped = {outside.resolve()} if outside else set()
    files: dict[Path, Path] = {}
    for name in inputs:
        path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises on `~$faq.xlsx`.)
        if path.resolve() in skipped:
            raise InputError(f"{path} is both read and written. Choose another output folder.")
        matches = _matches(path)
        if skipped.isdisjoint(path.resolve().parents):
            matches = [match for match in matches if skipped.isdisjoint(match.resolve().parents)]
        if not path.exists():
            matches = _without_results(matches, path, left_out)
        found = [file for match in matches for file in _walk(match, set(skipped), left_out)]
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


def _without_results(matches: list[Path], pattern: Path, left_out: dict[Path, str]) -> list[Path]:
    """A glob's matches, less those that a walk from its first folder would not have reached."""
    root = next(parent for parent in pattern.parents if parent.is_dir())
    is_result = cache(_is_result)
    kept = []
    for match in matches:
        below = [path for path in (match, *match.parents) if root in path.parents]
        if result := next((path for path in below if is_result(path)), None):
            left_out[result] = _RESULTS
        else:
            kept.append(match)
    return kept or matches


def _walk(path: Path, seen: set[Path], left_out: dict[Path, str]) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif not path.exists():
        raise InputError(f"{path} is a link to a file that does not exist. Mend or remove it.")
    elif path.is_dir() and path.resolve() not in seen:
        seen.add(path.resolve())
        for entry in sorted(path.iterdir()):
            if entry.name.startswith((".", "~$")) or entry.name in _CLUTTER:
                if not entry.name.endswith((LOCK_NAME, ".treadle")):
                    left_out[entry] = "hidden"
            elif _is_result(entry):
                left_out[entry] = _RESULTS
            else:
                yield from _walk(entry, seen, left_out)


def _is_result(path: Path) -> bool:
    """Whether a command wrote it, so that it may change while a run reads the folder around it."""
    if RunFolder(path.parent).owns(path.name):
        return True
    if not path.is_dir():
        return path.suffix in (".html", ".gguf") and is_output(path)
    names = {entry.name for entry in path.iterdir()}
    marks = (path / name for name, other in _RESULT_FOLDERS.items() if {name, other} <= names)
    if is_output(path) or any(is_manifest(mark, sys.maxsize, "format_version") for mark in marks):
        return True
    return "recipe.yaml" in names and RunFolder(path).holds_run()
