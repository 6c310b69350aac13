"""What each method asks the writer about one passage, and which replies it keeps.

The next requests follow from the passage and its earlier replies alone. So neither a kill, nor the
order in which replies come, nor the number of shards changes what is asked.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Literal

from treadle.evals.answers import judge_final_answer
from treadle.files import json_sha256
from treadle.study.passages import Passage
from treadle.study.prompts import fill
from treadle.study.writer import Ask, Reply
from treadle.text.tokenizer import Tokenizer

Method = Literal["active", "active-generic", "active-directed", "paraphrase", "questions", "repeat"]
QUIZ = "quiz"
FLAWS = ("cut_off", "empty", "looping", "duplicate")

_PLANS = {
    "active": ("generic", "directed"),
    "active-generic": ("generic",),
    "active-directed": ("directed",),
}
_PATIENCE = 8
"""A passage is given up when under one in so many of its replies is of use."""
_STRATEGIES_IN_A_PLAN = 5
_LOOP_WINDOW = 24
_QUESTION = re.compile(
    r"^[\W\d]*(?:(?:Question|Q) ?\d*\**[:.]\**)?(.+[?？])\**\s+\W*(?:Answer|A) ?\d*\**:\**(.+)",
    re.MULTILINE | re.IGNORECASE,
)


@dataclass(frozen=True)
class Text:
    text: str
    tokens: int
    strategy: str | None
    writer: str | None
    fingerprint: str


@dataclass
class Course:
    """One method's work on one passage, as far as the finished requests take it."""

    texts: list[Text] = field(default_factory=list)
    questions: dict[str, str] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    missing: list[Ask] = field(default_factory=list)
    """What it needs next. Nothing once it is complete."""


@dataclass(frozen=True)
class Syllabus:
    prompts: Mapping[str, str]
    tokenizer: Tokenizer
    tokens_per_token: float
    """The material that a method writes for each token of a passage."""
    writer: str
    max_tokens: int
    temperature: float
    reply_to: Callable[[str], Reply | None]

    def course(self, passage: Passage, method: str) -> Course:
        course = Course()
        if method == "repeat":
            text = passage.named(passage.text)
            course.texts.append(Text(text, passage.tokens, None, None, json_sha256(text)))
        elif method == QUIZ:
            self._quiz(course, passage)
        else:
            self._material(course, passage, method)
        return course

    def _material(self, course: Course, passage: Passage, method: str) -> None:
        wanted, tokens, asked = passage.tokens * self.tokens_per_token, 0, 0
        strategies: list[str] = []
        seen, plans = set(), 0
        while tokens < wanted and (asked < _PATIENCE or _PATIENCE * len(course.texts) >= asked):
            usual = tokens / asked if tokens else self.max_tokens / 2
            count = min(math.ceil((wanted - tokens) / usual), max(_PATIENCE, 4 * asked))
            while (kinds := _PLANS.get(method)) and len(strategies) < asked + count:
                if plans >= _PATIENCE and _PATIENCE * len(strategies) < plans:
                    return
                short = asked + count - len(strategies)
                more = len(kinds) * math.ceil(short / _STRATEGIES_IN_A_PLAN / len(kinds))
                numbers = range(plans, plans + more)
                asks = [self._ask(passage, method, kinds[n % len(kinds)], n) for n in numbers]
                replies = self._replies(course, asks)
                if course.missing:
                    return
                lists = [read_strategies(reply) for reply in replies]
                useless = (reply for reply, its in zip(replies, lists, strict=True) if not its)
                course.counts.update(flaw_of(reply) or "empty" for reply in useless)
                # The kinds take turns, so that a small budget gets all. The order must not depend
                # on `more`, or another budget would ask anew for what is written.
                for at in range(0, more, len(kinds)):
                    turns = zip_longest(*lists[at : at + len(kinds)])
                    strategies += [way for turn in turns for way in turn if way]
                plans += more
            ways = {n: strategies[n] if kinds else "" for n in range(asked, asked + count)}
            prompt = "apply" if kinds else method
            asks = [self._ask(passage, method, prompt, n, way) for n, way in ways.items()]
            replies = self._replies(course, asks)
            if course.missing:
                return
            for way, reply in zip(ways.values(), replies, strict=True):
                fingerprint = json_sha256(re.findall(r"\w+", reply.text.casefold()))
                if flaw := flaw_of(reply) or ("duplicate" if fingerprint in seen else None):
                    course.counts[flaw] += 1
                    continue
                seen.add(fingerprint)
                text = passage.named(reply.text.strip().encode(errors="replace").decode())
                size = len(self.tokenizer.encode(text))
                course.texts.append(Text(text, size, way or None, reply.writer, fingerprint))
                tokens += size
            asked += count

    def _quiz(self, course: Course, passage: Passage) -> None:
        for start in range(0, _PATIENCE, 2):
            asks = [self._ask(passage, QUIZ, QUIZ, number) for number in (start, start + 1)]
            for reply in self._replies(course, asks):
                course.questions |= read_questions(reply, passage)
            if course.missing or course.questions:
                return

    def _ask(self, passage: Passage, method: str, name: str, number: int, way: str = "") -> Ask:
        blanks = {"subject": passage.subject, "document": passage.text, "strategy": way}
        prompt = fill(self.prompts[name], **blanks)
        settings = self.max_tokens, self.temperature
        key = json_sha256([self.writer, method, number, passage.subject, prompt, *settings])
        return Ask(key[:32], prompt, passage.document, *settings)

    def _replies(self, course: Course, asks: list[Ask]) -> list[Reply]:
        found = [self.reply_to(ask.key) for ask in asks]
        course.missing = [ask for ask, reply in zip(asks, found, strict=True) if reply is None]
        replies = [reply for reply in found if reply]
        course.counts["requests"] += len(replies)
        course.counts["prompt_tokens"] += sum(reply.prompt_tokens for reply in replies)
        course.counts["completion_tokens"] += sum(reply.completion_tokens for reply in replies)
        return replies


def flaw_of(reply: Reply) -> str | None:
    """A text loops if over half of its stretches of 24 characters have come before."""
    text = " ".join(reply.text.split())
    starts = range(len(text) - _LOOP_WINDOW + 1)
    if 2 * len({text[at : at + _LOOP_WINDOW] for at in starts}) < len(starts):
        return "looping"
    if reply.is_cut_off:
        return "cut_off"
    return None if re.search(r"\w", text) else "empty"


def read_strategies(reply: Reply) -> list[str]:
    """The parts under headings. Small writers number them instead, or write paragraphs."""
    parts = re.split(r"^(?=#{1,6} )", reply.text, flags=re.MULTILINE)[1:]
    parts = [part for part in parts if "\n" in part.strip()]  # Not a title over them all.
    if len(parts) < 2:
        parts = re.split(r"^(?=\**\d+[.)] )", reply.text, flags=re.MULTILINE)[1:] or parts
    parts = parts or reply.text.split("\n\n")
    whole = (part.strip() for part in parts[: -1 if reply.is_cut_off else None])
    clean = (part.encode(errors="replace").decode() for part in whole if re.search(r"\w", part))
    return list(dict.fromkeys(clean))


def read_questions(reply: Reply, passage: Passage) -> dict[str, str]:
    """Those whose answer is short, and stands in the passage but not in the question."""
    text = reply.text.rpartition("\n")[0] if reply.is_cut_off else reply.text
    questions = {}
    for found in _QUESTION.finditer(text.encode(errors="replace").decode()):
        question, answer = passage.named(found[1].strip()), found[2].strip(" .*")
        is_in = [judge_final_answer(one, [answer])["contains"] for one in (passage.text, question)]
        if len(answer.split()) <= 8 and is_in == [1, 0]:
            questions[question] = answer
    return questions
