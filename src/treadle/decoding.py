"""The encoding of bytes that do not say theirs."""

import re
from functools import lru_cache

_JUDGED_BYTES = 1 << 12


def guess_encoding(sample: bytes) -> str | None:
    """UTF-8, in which a stray byte may occur, else what chardet finds. None if it is not text."""
    beyond_ascii = len(sample) - len(sample.decode("ascii", "ignore"))
    invalid = len(sample) - len(sample.decode("utf-8", "ignore").encode())
    if invalid <= beyond_ascii // 4 and sample.count(0) <= len(sample) // 20:
        return "utf-8-sig"
    if 0 in sample:
        encoding = _detect(sample[:1024])
        return encoding if encoding and encoding.startswith("utf") else None
    # Long runs of ASCII would crowd out the bytes that tell.
    telling = re.sub(rb"([\0-\x7f]{60})[\0-\x7f]+([\0-\x7f]{60})", rb"\1\2", sample)
    return _detect(telling[:_JUDGED_BYTES])


@lru_cache(64)
def _detect(sample: bytes) -> str | None:
    import chardet

    encoding = chardet.detect(sample)["encoding"]
    return encoding.lower() if encoding else None
