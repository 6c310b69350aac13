"""Telling an untouched earlier export, which may be replaced, from anything else.

Each export records what it was made from, and checksums of what was written.
"""

import hashlib
import re
from io import BufferedIOBase
from pathlib import Path

from treadle.errors import InputError
from treadle.files import NewerFormatError, file_sha256, read_manifest, write_json
from treadle.ownership import EXPORT_KEY_WITHIN, EXPORT_MANIFEST

_FORMAT = 1
_DESKTOP_LITTER = {".DS_Store", "Thumbs.db"}
# In a GGUF file the record is an early metadata value, whose checksum covers all that follows
# it. A file that llama-quantize makes from ours inherits the value and fails the checksum.
BLANK_STAMP = f"format_version={_FORMAT} source={'0' * 64} content={'0' * 64}"
_STAMP = re.compile(rb"format_version=(\d+) source=(?P<source>\w{64}) content=(?P<content>\w{64})")


def stamp_folder(folder: Path, source: str) -> None:
    files = {path.name: file_sha256(path) for path in sorted(folder.iterdir())}
    write_json(
        folder / EXPORT_MANIFEST, {"format_version": _FORMAT, "source": source, "files": files}
    )


def stamp_gguf(path: Path, source: str) -> None:
    with path.open("r+b") as file:
        stamp = next(_STAMP.finditer(file.read(EXPORT_KEY_WITHIN)))
        for part, value in (("source", source), ("content", _hash_from(file, stamp.end()))):
            file.seek(stamp.start(part))
            file.write(value.encode())


def source_of_folder(folder: Path) -> str | None:
    """What a whole earlier export was made from. Refuses a path that holds anything else."""
    if not folder.exists():
        return None
    if not folder.is_dir():
        raise _refusal(folder, "is a file, and this format is a folder")
    present = {path.name for path in folder.iterdir()} - _DESKTOP_LITTER
    if not present:
        return None
    if EXPORT_MANIFEST not in present:
        raise _refusal(folder, "holds files that treadle did not export")
    manifest = read_manifest(folder / EXPORT_MANIFEST, _FORMAT)
    files = manifest.get("files")
    files = files if isinstance(files, dict) else {}
    for name in sorted(present - {EXPORT_MANIFEST}):
        if not (folder / name).is_file() or files.get(name) != file_sha256(folder / name):
            raise _refusal(folder, f"is an export in which {name} was added or changed")
    return str(manifest.get("source")) if present >= files.keys() else None


def source_of_gguf(path: Path) -> str | None:
    """As `source_of_folder`."""
    if not path.exists():
        return None
    if not path.is_file():
        raise _refusal(path, "is a folder, and this format is a file")
    if path.stat().st_size == 0:
        return None
    with path.open("rb") as file:
        stamp = _STAMP.search(file.read(EXPORT_KEY_WITHIN))
        if stamp is None:
            raise _refusal(path, "is a file that treadle did not export")
        if int(stamp[1]) > _FORMAT:
            raise NewerFormatError(
                f"{path} has format_version {int(stamp[1])}, and this treadle reads up to "
                f"{_FORMAT}. Upgrade treadle, or choose another --out."
            )
        if _hash_from(file, stamp.end()) != stamp["content"].decode():
            raise _refusal(path, "was changed after it was exported")
    return stamp["source"].decode()


def _hash_from(file: BufferedIOBase, start: int) -> str:
    file.seek(start)
    return hashlib.file_digest(file, "sha256").hexdigest()


def _refusal(path: Path, reason: str) -> InputError:
    return InputError(f"{path} {reason}. Choose another --out, or move it away.")
