"""Having the material written, and saving it as sources for any recipe."""

import sqlite3
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from treadle.console import note, short_count, warn
from treadle.errors import TreadleError
from treadle.files import PARTIAL_FILES, to_json
from treadle.ownership import output_file
from treadle.study.journal import Journal
from treadle.study.methods import FLAWS, QUIZ, Course, Syllabus
from treadle.study.passages import Passage, Passages
from treadle.study.writer import Ask, Reply, Writer
from treadle.tables.remarks import some_of

COUNTS = ("texts", "tokens", *FLAWS, "requests", "prompt_tokens", "completion_tokens")
_QUIZ_PASSAGES = 200
_PROGRESS_SECONDS = 10.0


@dataclass(frozen=True)
class Material:
    passages: Passages
    syllabus: Syllabus
    journal: Journal

    def write(self, writer: Writer, methods: Sequence[str], shard: tuple[int, int]) -> None:
        """Go through the shard's passages, again and again, until none needs another reply."""
        journal, shown = self.journal, time.monotonic()
        complete = bytearray(self.passages.count * len(methods))
        rounds = reached = 0
        wanted = self.passages.tokens * self.syllabus.tokens_per_token
        wanted *= len(set(methods) - {QUIZ, "repeat"})

        def progress(state: str) -> None:
            note(
                f"{state}: {journal.requests:,} requests, {short_count(journal.prompt_tokens)} "
                f"tokens in and {short_count(journal.completion_tokens)} out, for "
                f"{short_count(wanted)} of material."
            )

        def missing() -> Iterator[Ask]:
            nonlocal rounds, reached
            rounds += 1
            for place, passage, method in self._work(methods, shard):
                reached = passage.number + 1
                if not complete[place]:
                    asks = self.syllabus.course(passage, method).missing
                    complete[place] = not asks
                    yield from asks

        def keep(ask: Ask, reply: Reply) -> None:
            nonlocal shown
            journal.add(ask, reply)
            if time.monotonic() - shown > _PROGRESS_SECONDS:
                shown = time.monotonic()
                progress(f"Round {rounds}, passage {reached:,} of {self.passages.count:,}")

        while first := next(asks := missing(), None):
            writer.write(chain([first], asks), keep)
        journal.sync()
        progress("Written")

    def is_complete(self, methods: Sequence[str]) -> bool:
        """Whether every shard has done its part."""
        self.journal.refresh()
        work = self._work(methods, (0, 1))
        return not any(self.syllabus.course(one, method).missing for _, one, method in work)

    def save(self, method: str, path: Path) -> dict[str, int]:
        """Write one method's texts, and return its `COUNTS`."""
        counts: Counter[str] = Counter()
        bare: dict[str, None] = {}
        path.parent.mkdir(exist_ok=True)
        for leftover in path.parent.glob(PARTIAL_FILES):
            leftover.unlink()
        with (
            closing(sqlite3.connect("")) as seen,
            output_file(path) as scratch,
            scratch.open("w", encoding="utf-8") as file,
        ):
            seen.execute("CREATE TABLE seen (fingerprint PRIMARY KEY) WITHOUT ROWID")
            insert = "INSERT OR IGNORE INTO seen VALUES (?)"
            for passage, course in self.courses(method):
                texts = [t for t in course.texts if seen.execute(insert, [t.fingerprint]).rowcount]
                counts.update(course.counts, texts=len(texts), tokens=sum(t.tokens for t in texts))
                counts["duplicate"] += len(course.texts) - len(texts)
                if not texts:
                    bare[passage.document] = None
                for one in texts:
                    origin = {"document": passage.document, "subject": passage.subject}
                    how = {"method": method, "strategy": one.strategy, "writer": one.writer}
                    file.write(to_json({"text": one.text, **origin, **how}) + "\n")
            if not counts["texts"]:
                flaws = ", ".join(f"{counts[flaw]} {flaw.replace('_', ' ')}" for flaw in FLAWS)
                raise TreadleError(
                    f"The writer gave no usable text for {method}: {flaws}, in "
                    f"{counts['requests']} replies. Raise --max-tokens, or choose another --writer."
                )
        if bare:
            warn(f"{method}: the writer gave no usable text for passages of {some_of(bare)}.")
        return {name: counts[name] for name in COUNTS}

    def courses(self, method: str) -> Iterator[tuple[Passage, Course]]:
        for _, passage, _ in self._work([method], (0, 1)):
            yield passage, self.syllabus.course(passage, method)

    def _work(
        self, methods: Sequence[str], shard: tuple[int, int]
    ) -> Iterator[tuple[int, Passage, str]]:
        index, shards = shard
        stride = -(-self.passages.count // _QUIZ_PASSAGES)
        for passage in self.passages:
            for place, method in enumerate(methods, passage.number * len(methods)):
                is_ours = passage.number % shards == index % shards
                if is_ours and (method != QUIZ or passage.number % stride == 0):
                    yield place, passage, method
