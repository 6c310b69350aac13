"""Opening a file, however it is compressed and in whichever encoding it was saved."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from treadle.decoding import guess_encoding
from treadle.errors import InputError
from treadle.tables.remarks import remark

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

NAME_THE_ENCODING = "Name its `encoding` (in a recipe, or with --encoding), or save it as UTF-8."
_CHUNK = 1 << 20
_MOST_CHUNKS = 256


def _open_zstd(path: Path) -> Any:
    widest = zstd.DecompressionParameter.window_log_max
    return zstd.open(path, options={widest: widest.bounds()[1]})


def _open_lz4(path: Path) -> Any:
    import pyarrow

    return pyarrow.input_stream(str(path), compression="lz4")


_UNPACKERS: dict[bytes, Callable[[Path], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ\x00|\]\x00\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _open_zstd,
    rb"\x04\x22\x4d\x18": _open_lz4,
}


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """What a file holds, unpacked if its first bytes are those of a compressed stream."""
    try:
        with path.open("rb") as file:
            start = file.peek(16)
            unpack = next((f for magic, f in _UNPACKERS.items() if re.match(magic, start)), None)
            with unpack(path) if unpack else file as content:
                yield content
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        reason = str(getattr(error, "strerror", None) or error).rstrip(".")
        raise InputError(f"Cannot read {path}: {reason}.") from error


@contextmanager
def open_text(path: Path, encoding: str | None = None, errors: str = "strict") -> Iterator[TextIO]:
    """A text file, with every kind of line end read as a newline."""
    encoding = encoding or _encoding_of(path)
    is_utf8 = codecs.lookup(encoding).name.startswith("utf-8")
    try:
        with (
            open_bytes(path) as content,
            io.TextIOWrapper(content, "utf-8-sig" if is_utf8 else encoding, errors) as file,
        ):
            yield file
    except UnicodeError as error:
        near = ""
        if isinstance(error, UnicodeDecodeError):
            around = error.object[max(0, error.start - 30) : error.end + 10]
            near = f" near {around.decode(encoding, 'replace')!r}"
        raise InputError(
            f"{path} reads as {'UTF-8' if is_utf8 else encoding}, but is damaged or changes its "
            f"encoding{near}. {NAME_THE_ENCODING}"
        ) from error


def _encoding_of(path: Path) -> str:
    with open_bytes(path):  # For its message, if the file is not there.
        status = path.stat()
    encoding, words = _guess(path, status.st_size, status.st_ctime_ns)
    if encoding is None:
        raise InputError(f"{path} is not text in an encoding that can be told. {NAME_THE_ENCODING}")
    if not encoding.startswith("utf"):
        remark(
            f"warning: {path} is not UTF-8, and is read as {codecs.lookup(encoding).name}. If "
            f"{words} looks wrong, name its `encoding`."
        )
    return encoding


@lru_cache(8)  # One reader opens its file several times.
def _guess(path: Path, *_stamps: int) -> tuple[str | None, str]:
    """The encoding of the first bytes beyond ASCII, and some words that it makes of them."""
    with open_bytes(path) as file:
        sample = file.read(_CHUNK)
        for _ in range(_MOST_CHUNKS):
            if not sample or not sample.isascii() or 0 in sample:
                break
            sample = file.read(_CHUNK)
        sample += file.read(_CHUNK)
    encoding = guess_encoding(sample)
    if encoding is None or encoding.startswith("utf"):
        return encoding, ""
    words = re.findall(r"\w{0,12}[^\x00-\x7f]\w{0,12}", sample.decode(encoding, "replace"))
    return encoding, repr(" ".join(list(dict.fromkeys(words))[:5]))
