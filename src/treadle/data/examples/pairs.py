"""From a row with a chosen and a rejected answer to an example."""

import os
from dataclasses import replace
from typing import Any

from treadle.data.examples import turns
from treadle.data.examples.example import Chat, Example, UnusableRow
from treadle.data.examples.layouts import Columns
from treadle.data.examples.row_reader import RowReader
from treadle.data.examples.values import exact_text, is_blank
from treadle.recipe.data import SourceSpec
from treadle.tables.cells import find_column
from treadle.tables.records import Record
from treadle.text.messages import REASONING_KEYS, Message, is_learned

# Under these names, two texts are a prompt and its completion, which get no template.
_PROMPT, _COMPLETION = "prompt", "completion"
# One chat may leave these out, but two values make two messages.
_SPEAKER_KEYS = ("name", "channel")


class PairReader(RowReader):
    """Each answer is read as a row of its own, so a pair may have any form that an example has."""

    def __init__(self, record: Record, layout: Columns, spec: SourceSpec) -> None:
        super().__init__(record, layout, spec)
        self._sides: list[RowReader] = []

    def read(self) -> Example:
        self._check_keys()
        layout = self._layout
        pair = layout.answer, layout.rejected
        values = {c: v for c, v in self._record.values.items() if c not in pair}
        answers = list(map(self._peek, pair))
        of_side = replace(layout, answer=_COMPLETION, rejected=None)
        if any(map(is_blank, answers)):
            raise UnusableRow("the chosen or the rejected answer is empty")
        if shared := self._shared_prompt(*answers):
            # Beside whole chats, a column of prompts or messages only repeats them.
            values.pop(layout.chat or "", None)
            question = layout.question or find_column(list(values), _PROMPT) or _PROMPT
            values[question], *answers = shared
            of_side = replace(of_side, chat=None, question=question)
        self._sides = [
            reader(replace(self._record, values=values | {_COMPLETION: a}), of_side, self._spec)
            for reader, a in zip((RowReader, _RejectedReader), answers, strict=True)
        ]
        chosen, rejected = (side.read() for side in self._sides)
        for ours, theirs in zip(chosen.messages, rejected.messages, strict=False):
            if not _says_the_same(ours, theirs):
                break
            if ours["role"] == "assistant":  # What both chats have is part of the prompt.
                ours["weight"] = theirs["weight"] = 0
        if not all(any(map(is_learned, side.messages)) for side in (chosen, rejected)):
            raise UnusableRow("the chosen and the rejected answer are the same")
        return replace(chosen, rejected=rejected)

    def unused(self) -> list[str]:
        return list(dict.fromkeys(what for side in self._sides for what in side.unused()))

    def _shared_prompt(self, chosen: Any, rejected: Any) -> tuple[Any, Any, Any] | None:
        """The prompt and the two answers, where each column has the prompt before its answer."""
        first, second = _as_chat(chosen), _as_chat(rejected)
        if bool(first) != bool(second):
            raise UnusableRow("one of the two answers is messages, and the other is not")
        if first and second and not (self._is_answer(first[0]) and self._is_answer(second[0])):
            pairs = list(zip(self._turns(first), self._turns(second), strict=False))
            length = next((n for n, pair in enumerate(pairs) if not _says_the_same(*pair)), None)
            if length is None:
                raise UnusableRow("the chosen and the rejected answer are the same")
            if not (self._is_answer(first[length]) and self._is_answer(second[length])):
                raise UnusableRow("the chosen and the rejected chat have different prompts")
            # Both answers follow one prompt, which has the keys of either chat.
            shared = [first[n] | _only_in(b, a) for n, (a, b) in enumerate(pairs[:length])]
            return self._after_prompt(shared), first[length:], second[length:]
        if self._layout.question or self._layout.chat:
            return None
        if first or second:
            raise UnusableRow("the pair has no prompt")
        chosen, rejected = exact_text(chosen), exact_text(rejected)
        prompt = os.path.commonprefix([chosen, rejected]).removesuffix(" ")  # noqa: RUF071
        if chosen == rejected:
            raise UnusableRow("the chosen and the rejected answer are the same")
        if not prompt:
            raise UnusableRow("the pair has no prompt, and its two texts begin differently")
        return prompt, chosen[len(prompt) :], rejected[len(prompt) :]

    def _is_answer(self, message: Any) -> bool:
        return bool(turns.answers_in(self._turns([message])))

    def _after_prompt(self, shared: list[Any]) -> list[Any]:
        """A column of messages comes first, unless it only repeats what both chats have."""
        given = turns.as_messages(self._peek(self._layout.question))
        if not given:
            return shared
        known = self._turns(shared)
        repeats = all(any(_says_the_same(a, b) for b in known) for a in self._turns(given))
        return shared if repeats else given + shared


class _RejectedReader(RowReader):
    def _answer(self) -> Chat:
        """A mark against learning any of it only repeats that it is the rejected one."""
        messages = super()._answer()
        answers = turns.answers_in(messages)
        if all(answer.get("weight") == 0 for answer in answers):
            for answer in answers:
                del answer["weight"]
        return messages


def _says_the_same(one: Message, other: Message) -> bool:
    """Ids, scores, marks and the like often differ between two copies of a message."""
    speakers = (key for key in _SPEAKER_KEYS if key in one and key in other)
    return _said(one) == _said(other) and all(one[key] == other[key] for key in speakers)


def _said(message: Message) -> tuple[Any, ...]:
    reasoning = next((message[key] for key in REASONING_KEYS if key in message), None)
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return message["role"], message["content"], reasoning, calls


def _only_in(message: Message, other: Message) -> dict[str, Any]:
    return {key: value for key, value in message.items() if key not in other}


def _as_chat(value: Any) -> list[Any] | None:
    """Messages with an unknown role count too, so that they are refused and not read as text."""
    if isinstance(value, list) and any(isinstance(m, dict) and "role" in m for m in value):
        return value
    return turns.as_messages(value)
