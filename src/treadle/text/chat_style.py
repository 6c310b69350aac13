"""How a template ends answers and takes tool calls, found by trying it on small chats."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

from treadle.text.chat_sandbox import ChatTemplate
from treadle.text.chat_tokens import any_of
from treadle.text.messages import (
    END_THINK,
    NO_VARIABLES,
    REASONING_KEYS,
    THINK,
    ChatRefused,
    Message,
    Variables,
    with_reasoning_aliases,
)
from treadle.text.tokenizer import Tokenizer

MARK = "\U0010fffd"
"""Text that no message holds, to see where a template puts it."""
_QUESTION = {"role": "user", "content": "?"}
_ANSWER = {"role": "assistant", "content": MARK}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"a": MARK}}}
_RESULT, _END_RESULT = "<tool_response>", "</tool_response>"


@dataclass(frozen=True)
class _CallForm:
    """The form in which a template wants a tool call. It prints nothing or nonsense for others."""

    arguments_as_text: bool
    no_content: str | None

    def of(self, answer: Message) -> Message:
        def formed(call: dict[str, Any]) -> dict[str, Any]:
            text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            return call | {"function": call["function"] | {"arguments": text}}

        calls = [formed(call) if self.arguments_as_text else call for call in answer["tool_calls"]]
        return {**answer, "content": answer["content"] or self.no_content, "tool_calls": calls}


@dataclass(frozen=True)
class _Ending:
    """What follows the text of a chat's last answer."""

    closing: str
    """Up to the token that ends the turn. Empty if there is none."""
    token: str
    rest: str


class ChatStyle:
    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self._template = ChatTemplate(source)
        self._tokenizer = tokenizer
        self._named = tokenizer.named_tokens
        self._added = any_of(tokenizer.added_tokens)
        stop_ids = {id_ for id_ in (tokenizer.eos_id, *tokenizer.stop_ids) if id_ is not None}
        self._stops = tuple(filter(None, map(tokenizer.backend.id_to_token, stop_ids)))
        self._stop = re.compile(any_of(self._stops))
        self._openers: dict[str, str | None] = {}

    def render(self, messages: Sequence[Message], variables: Variables, *, prompt: bool) -> str:
        formed = [self._call_form.of(m) if m.get("tool_calls") else m for m in messages]
        return self._render(formed, prompt=prompt, variables=variables)

    def with_bare_results(self, messages: Sequence[Message], variables: Variables) -> list[Message]:
        """Hermes' results come in tags, several to a message. Many templates add the same tags."""
        chat: list[Message] = []
        for message in messages:
            text = str(message["content"]).strip() if message["role"] == "tool" else ""
            if text.startswith(_RESULT) and self._tags_result(chat, message, variables):
                chat += [{**message, "content": result} for result in _untagged(text)]
            else:
                chat.append(message)
        return chat

    def finish(self, reply: str, next_role: str | None) -> tuple[str, str]:
        """A reply up to the token at which generation stops, and what the template puts after."""
        ending = self.ending
        body = reply.removesuffix(ending.rest)
        ends = (*self._stops, ending.token) if ending.token else self._stops
        if (trimmed := body.rstrip() if ending.token else body).endswith(ends):
            return trimmed, reply[len(trimmed) :]
        # Without an end to learn, replies would never stop.
        end = ending.closing or self._opener(next_role) or self._named.get("eos_token", "")
        return body + end, ""

    @cached_property
    def ending(self) -> _Ending:
        after = self._render([_QUESTION, _ANSWER]).rpartition(MARK)[2]
        in_every_turn = os.path.commonprefix([after, self._between("user")])  # noqa: RUF071
        run = re.match(rf"\s*(?:{self._added})*", in_every_turn)
        closers = run[0] if run else ""
        # Some close a turn with several tokens, of which only the last stops generation.
        is_all = closers.strip() == after.strip()
        last = (
            self._stop.search(closers)
            or (is_all and re.search(rf"(?:{self._added})\Z", closers))
            or re.match(rf"\s*(?:{self._added})", after)
            or self._stop.search(after)
        )
        if not last:
            return _Ending("", "", after)
        token = last[0] if last[0] in self._tokenizer.added_tokens else last[0].lstrip()
        return _Ending(after[: last.end()], token, after[last.end() :])

    @cached_property
    def answer_marks(self) -> set[str]:
        """The control tokens that belong inside an answer, around its reasoning or its calls."""
        calling = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
        thinking = _ANSWER | dict.fromkeys(REASONING_KEYS, "!")
        texts = [self._tried([_QUESTION, a]) for a in (self._call_form.of(calling), thinking)]
        frame = self._tried([_QUESTION, _ANSWER]) + self._between("user")
        controls = self._tokenizer.control_tokens.keys() - set(self._stops)
        marks = {c for c in controls if c not in frame and any(c in text for text in texts)}
        return marks | {THINK, END_THINK}

    @cached_property
    def _call_form(self) -> _CallForm:
        forms = [_CallForm(*pair) for pair in product((False, True), ("", None))]
        for form in forms:
            calling = form.of({"role": "assistant", "content": "", "tool_calls": [_CALL]})
            text = self._tried([_QUESTION, calling])
            if MARK in text:  # Python's own spelling of an object would have escaped it.
                return form
        return forms[0]

    def _tags_result(self, chat: Sequence[Message], result: Message, variables: Variables) -> bool:
        text = self.render([*chat, {**result, "content": MARK}], variables, prompt=True)
        return _END_RESULT in text.partition(MARK)[2]

    def _opener(self, role: str | None) -> str | None:
        """In some formats an answer ends with the token that opens the next turn."""
        if role and role not in self._openers:
            stop = self._stop.match(self._between(role))
            self._openers[role] = stop and stop[0]
        return self._openers.get(role or "")

    def _between(self, role: str) -> str:
        return self._tried([_QUESTION, _ANSWER, _QUESTION | {"role": role}]).partition(MARK)[2]

    def _tried(self, messages: Sequence[Message]) -> str:
        with suppress(ChatRefused):
            return self._render(messages)
        return ""

    def _render(
        self,
        messages: Sequence[Message],
        *,
        prompt: bool = False,
        variables: Variables = NO_VARIABLES,
    ) -> str:
        given = {**self._named, **variables, "add_generation_prompt": prompt}
        return self._template.render(list(map(with_reasoning_aliases, messages)), **given)


def _untagged(text: str) -> list[str]:
    *blocks, rest = (block.strip() for block in text.split(_END_RESULT))
    if rest or any(block.rfind(_RESULT) != 0 for block in blocks):
        raise ChatRefused(
            f"A tool's result is only partly inside {_RESULT} tags, which the chat template adds."
        )
    return [block.removeprefix(_RESULT).strip() for block in blocks]
