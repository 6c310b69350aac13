"""Cutting long documents into passages: the units that are tokenized, and held out."""

import re
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

LONGEST_WHOLE = 16_384
"""A document of up to this many characters is one passage."""
_SHORTEST, _USUAL, _LONGEST = 256, 4096, 65_536
# Where pre-tokenizers split anyway: before a single space, or after a single line end.
_SEAM = re.compile(r"(?<=\S)(?= \S)|(?<=\S\n)(?=\S)")


class Passage(NamedTuple):
    text: str
    opens: bool = True
    """Whether a document begins with it."""
    closes: bool = True


def cut_document(blocks: Iterable[str]) -> Iterator[Passage]:
    """The passages of a document that arrives in blocks of any size. A blank one has none."""
    text, opens = "", True
    for block in blocks:
        text += block
        start = 0
        while len(text) - start > _LONGEST:
            end = _next_cut(text, start)
            yield Passage(text[start:end], opens, closes=False)
            start, opens = end, False
        text = text[start:]
    if opens and len(text) <= LONGEST_WHOLE:
        if text and not text.isspace():
            yield Passage(text)
        return
    start = 0
    while start < len(text):
        end = _next_cut(text, start)
        yield Passage(text[start:end], opens, closes=end == len(text))
        start, opens = end, False


def _next_cut(text: str, start: int) -> int:
    """Where a passage ends. Lines decide by their own hash, so repeated text is cut alike."""
    position = start + LONGEST_WHOLE
    line = text.find("\n", start + _SHORTEST, position) + 1
    while line and (end := text.find("\n", line, position) + 1):
        if zlib.crc32(text[line:end].encode()) < (end - line) * (2**32 // _USUAL):
            position = end
            break
        line = end
    limit = min(start + _LONGEST, len(text))
    seam = _SEAM.search(text, position, limit)
    return seam.start() if seam else limit
