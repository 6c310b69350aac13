"""Documents cut into passages, which wait on disk so that their number costs no memory."""

import re
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from treadle.files import json_sha256
from treadle.study.documents import Document
from treadle.text.tokenizer import Tokenizer

PASSAGE_BYTES = 3000
# Before headings, then after paragraphs, sentences, lines and words, then anywhere.
_BREAKS = [
    re.compile(pattern)
    for pattern in (
        r"(?<=\n)(?=#{1,6} )",
        r"(?<=\n\n)",
        r"(?<=[.!?]\s)(?![a-z])|(?<=[。！？])",
        r"(?<=\n)",
        r"(?<= )",
        r"(?<=.)",
    )
]
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]|[^\W_\u0e00-\u0eff\u3040-\u9fff]+")


@dataclass(frozen=True)
class Passage:
    number: int
    document: str
    subject: str
    text: str
    tokens: int

    def named(self, text: str) -> str:
        """`text`, under the subject as a title unless it names that itself."""
        is_named = re.search(rf"(?<!\w){re.escape(self.subject)}(?!\w)", text, re.I)
        return text if is_named else f"{self.subject}\n\n{text}"


def cut(text: str, limit: int = PASSAGE_BYTES) -> Iterator[str]:
    """Passages of at most `limit` bytes, which end at the largest breaks that allow it."""
    held: list[str] = []
    size = 0
    for piece in _pieces(text, limit, 0):
        if size + len(piece.encode()) > limit:
            # A heading stays with its text.
            moved = [held.pop()] if re.fullmatch(r"#{1,6} .*\s*", held[-1]) else []
            if len("".join([*moved, piece]).encode()) > limit:
                held, moved = held + moved, []
            yield from filter(None, ["".join(held).strip()])
            held, size = moved, len("".join(moved).encode())
        held.append(piece)
        size += len(piece.encode())
    yield from filter(None, ["".join(held).strip()])


def _pieces(text: str, limit: int, level: int) -> Iterator[str]:
    if len(text.encode()) <= limit:
        yield text
    else:
        for part in _BREAKS[level].split(text):
            yield from _pieces(part, limit, level + 1)


class Passages:
    """Every distinct passage, in the documents' order."""

    def __init__(self, documents: Iterable[Document], tokenizer: Tokenizer) -> None:
        self._store = sqlite3.connect("")  # A file that is deleted with the process.
        columns = "document, subject, file, text, tokens, hash UNIQUE"
        self._store.execute(f"CREATE TABLE passages ({columns})")
        self.documents = 0
        for one in documents:
            self.documents += 1
            source = one.name, one.subject, one.file_words
            rows = (
                (*source, text, len(tokenizer.encode(text)), json_sha256([one.subject, text]))
                for text in cut(one.text)
            )
            self._store.executemany("INSERT OR IGNORE INTO passages VALUES (?,?,?,?,?,?)", rows)
        # Under one title, such as "Overview" or a site's name, the files' facts would be confused.
        self._store.execute(
            "UPDATE passages SET subject = subject || ' (' || file || ')' "
            "WHERE file NOT IN ('', subject) AND subject IN (SELECT subject FROM passages "
            "WHERE file != '' GROUP BY subject HAVING count(DISTINCT file) > 1)"
        )
        totals = self._store.execute("SELECT count(*), total(tokens) FROM passages").fetchone()
        self.count, self.tokens = map(int, totals)

    def __iter__(self) -> Iterator[Passage]:
        return self._select("ORDER BY rowid")

    def closest(self, texts: Iterable[str]) -> Iterator[Passage]:
        """For each text, the passage that BM25 ranks first."""
        store = self._store
        store.execute("DROP TABLE IF EXISTS words")
        store.execute("CREATE VIRTUAL TABLE words USING fts5(text, content='')")
        rows = ((one.number + 1, " ".join(_WORD.findall(one.named(one.text)))) for one in self)
        store.executemany("INSERT INTO words (rowid, text) VALUES (?, ?)", rows)
        for text in texts:
            query = " OR ".join(f'"{word}"' for word in _WORD.findall(text)[:200] or [""])
            best = "SELECT rowid FROM words WHERE words MATCH ? ORDER BY rank LIMIT 1"
            yield from self._select(f"WHERE rowid = coalesce(({best}), 1)", query)

    def close(self) -> None:
        self._store.close()

    def _select(self, clause: str, *values: str) -> Iterator[Passage]:
        query = f"SELECT rowid - 1, document, subject, text, tokens FROM passages {clause}"
        return (Passage(*row) for row in self._store.execute(query, values))
