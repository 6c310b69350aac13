"""Opening a text file in whichever encoding it was saved."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from treadle.console import warn
from treadle.errors import InputError

COMPRESSED_SUFFIXES = (".gz", ".zst", ".bz2")
_CHUNK = 1 << 20
_MOST_CHUNKS = 256
_MARKS = (  # UTF-32 comes first, because its mark begins with that of UTF-16.
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
# The Latin code pages differ in a few letters, too few for statistics to tell them apart in a
# small file. The right one spells the file in one language's alphabet; the first wins a tie.
_ALPHABETS = {
    "cp1252": ("àâçéèêëîïôœùûüÿ", "äöüßé", "áéíñóúü", "áàâãçéêíóôõú", "àèéìòù", "åäæéöø"),
    "cp1254": ("âçğıİîöşûü",),
    "cp1250": ("ąćęłńóśźż", "áčďéěíňóřšťúůýž", "áéíóöőúüű", "ăâîşţ", "čćđšž", "áäčďéíľĺňóôŕšťúýž"),
    "cp1257": ("ąčęėįšųūž", "āčēģīķļņšūž"),
}
_OTHER_SCRIPTS = ["cp1251", "cp1253", "cp1255", "cp1256", "cp874", "cp932", "gbk", "cp949", "cp950"]


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """A text file, perhaps compressed, with every kind of line end read as a newline."""
    encoding = "utf-8"
    try:
        encoding = _encoding_of(path)
        with io.TextIOWrapper(_open_bytes(path), encoding) as file:
            yield file
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except UnicodeError as error:
        near = ""
        if isinstance(error, UnicodeDecodeError):
            around = error.object[max(0, error.start - 30) : error.end + 10]
            near = f" near {around.decode(encoding, 'replace')!r}"
        raise InputError(
            f"{path} reads as {encoding}, but is damaged or changes its encoding{near}. "
            "Save it again as UTF-8."
        ) from error


def _open_bytes(path: Path) -> BinaryIO:
    if path.suffix.lower() not in COMPRESSED_SUFFIXES:
        return path.open("rb")
    import pyarrow

    return cast("BinaryIO", pyarrow.input_stream(str(path)))


def _encoding_of(path: Path) -> str:
    with _open_bytes(path) as file:
        sample = file.read(_CHUNK)
        for mark, encoding in _MARKS:
            if sample.startswith(mark):
                return encoding
        if sample.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1", b"%PDF")):
            raise InputError(f"{path} is not text. Give it the extension of its real format.")
        if sample.count(0) > len(sample) // 8:
            return "utf-16-le" if sample[1::2].count(0) > sample[::2].count(0) else "utf-16-be"
        for _ in range(_MOST_CHUNKS):
            if not sample or not sample.isascii():
                break
            sample = file.read(_CHUNK)
        sample += file.read(_CHUNK)
    # U+FFFD that the file itself holds is valid UTF-8, unlike that which the decoder puts in.
    decoded = sample.replace("\ufffd".encode(), "é".encode()).decode("utf-8", "replace")
    beyond_ascii = re.sub(r"[\x00-\x7f]+", "", decoded)
    cut_off = len(sample) > _CHUNK  # The sample may end inside a character.
    if beyond_ascii.count("\ufffd") <= len(beyond_ascii) // 4 + (
        cut_off and decoded[-1] == "\ufffd"
    ):
        return "utf-8"
    return _code_page(path, sample[: sample.rfind(b"\n")] if len(sample) > _CHUNK else sample)


@lru_cache(8)  # One warning, however often the file is opened.
def _code_page(path: Path, sample: bytes) -> str:
    runs = re.findall(rb"[\x80-\xff]+", sample)
    in_long_runs = sum(len(run) for run in runs if len(run) > 3)
    is_latin = in_long_runs < sum(map(len, runs)) / 4
    encoding = _latin_code_page(b"".join(runs)) if is_latin else _other_code_page(sample)
    if encoding is None:
        raise InputError(
            f"{path} is not UTF-8, and its code page cannot be told from its text. "
            "Save it as UTF-8 (in Excel: 'CSV UTF-8') or as xlsx."
        )
    word = re.search(r"\w{0,12}[^\x00-\x7f]\w{0,12}", sample.decode(encoding, "replace"))
    warn(
        f"{path} is not UTF-8, and is read as Windows code page {encoding}. "
        f"If {word and word[0]!r} looks wrong, save the file as UTF-8."
    )
    return encoding


def _latin_code_page(beyond_ascii: bytes) -> str:
    def misfits(encoding: str) -> int:
        text = beyond_ascii.decode(encoding, "replace")
        strange = re.sub(r"[\xa0¡¿«»‘’‚“”„–—…•°€£§©®™×÷±·ºª]", "", text)
        return 10 * text.count("\ufffd") + min(
            len(re.sub(f"[{alphabet}{alphabet.upper()}]", "", strange))
            for alphabet in _ALPHABETS[encoding]
        )

    # Western files mix languages and symbols, so another page must fit much better.
    return min(_ALPHABETS, key=lambda page: misfits(page) * (1 if page == "cp1252" else 3))


def _other_code_page(sample: bytes) -> str | None:
    from charset_normalizer import from_bytes

    # The detector judges by the share of odd letters, which the ASCII parts would dilute.
    words = b" ".join(re.findall(rb"(?:[\x80-\xff][\x40-\x7e]?)+", sample))
    matches = list(from_bytes(words, cp_isolation=_OTHER_SCRIPTS))[:2]
    is_clear = len({(match.chaos, match.coherence) for match in matches}) == len(matches)
    return matches[0].encoding if matches and is_clear else None
