"""The text of each answer of a chat, and of the prompt that inference would give it.

A template's rendering of a whole chat will not do: templates rewrite earlier turns, move the system
message, open a thought only in a prompt, and drop what they do not know.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from treadle.text.chat_style import MARK, ChatStyle
from treadle.text.messages import (
    END_THINK,
    REASONING_KEYS,
    THINK,
    ChatRefused,
    Message,
    Variables,
    leaves,
    split_reasoning,
)

_ANCHOR, _THOUGHT = "\U0010fffc", "\U0010fffb"
_INPUTS = {"system": "the system message", "user": "a question", "tool": "a tool's result"}


@dataclass(frozen=True)
class Turn:
    """One answer after the messages before it."""

    style: ChatStyle
    earlier: Sequence[Message]
    answer: Message
    variables: Variables

    @cached_property
    def prompt(self) -> str:
        if self.earlier:
            return self.style.render(self.earlier, self.variables, prompt=True)
        greeting = {"role": "assistant", "content": MARK}  # Nothing can ask for a first message.
        return self.style.render([greeting], self.variables, prompt=False).partition(MARK)[0]

    def reply(self) -> str:
        """All that the answer holds, as the model should write it after the prompt."""
        for form in self._forms():
            reply = self._after_prompt(form)
            if reply is not None and not self._lost_from(reply) and not self._thinks_twice(reply):
                return reply
        reply = self._assembled()
        if lost := self._lost_from(reply):
            raise _not_printed(lost)
        return reply

    def unprinted(self) -> dict[int, str]:
        """The inputs that the prompt lacks: messages by their index, and tools from -1 down."""
        inputs = {n: _INPUTS[m["role"]] for n, m in enumerate(self.earlier) if m["role"] in _INPUTS}
        marked = [
            {**m, "content": f"{MARK}{n}{_ANCHOR}{m['content']}{_ANCHOR}{n}{MARK}"}
            if n in inputs
            else m
            for n, m in enumerate(self.earlier)
        ]
        tools = []
        for n, tool in enumerate(self.variables.get("tools") or (), 1):
            inputs[-n] = "the tools' schemas"
            name = f"{MARK}{-n}{_ANCHOR}{-n}{MARK}"
            tools.append(tool | {"function": tool["function"] | {"name": name}})
        if not self.earlier:
            return inputs
        text = self.style.render(marked, {**self.variables, "tools": tools or None}, prompt=True)
        begun = set(re.findall(rf"{MARK}(-?\d+){_ANCHOR}", text))
        whole = begun & set(re.findall(rf"{_ANCHOR}(-?\d+){MARK}", text))
        return {n: what for n, what in inputs.items() if str(n) not in whole}

    @cached_property
    def _parts(self) -> tuple[str | None, str]:
        return split_reasoning(self.answer)

    def _with(self, reasoning: str | None, content: str) -> Message:
        rest = {key: value for key, value in self.answer.items() if key not in REASONING_KEYS}
        return (
            rest
            | dict.fromkeys(REASONING_KEYS if reasoning else (), reasoning)
            | {"content": content}
        )

    def _forms(self) -> Iterator[Message]:
        """The answer as it was given, and then with its reasoning where templates look for it."""
        yield self.answer
        reasoning, content = self._parts
        if reasoning:
            yield self._with(reasoning, content)
            if not self._skips_thought:
                yield self._with(None, _thought(reasoning) + content)

    def _after_prompt(self, answer: Message) -> str | None:
        """What the template prints for `answer`, if that goes on from the prompt."""
        whole = self.style.render([*self.earlier, answer], self.variables, prompt=False)
        if whole.startswith(self.prompt):
            return whole[len(self.prompt) :]
        told = self._tail(answer)
        return told[len(self._asked) :] if told.startswith(self._asked) else None

    def _tail(self, *answer: Message) -> str:
        """What follows the last earlier message, however those before it are rewritten."""
        last = [{**m, "content": m["content"] + _ANCHOR} for m in self.earlier[-1:]]
        chat = [*self.earlier[:-1], *last, *answer]
        return self.style.render(chat, self.variables, prompt=not answer).rpartition(_ANCHOR)[2]

    @cached_property
    def _asked(self) -> str:
        return self._tail() if self.earlier else self.prompt

    @cached_property
    def _header(self) -> str:
        """What the template prints before the text of an answer without reasoning."""
        header, found, _ = self._tail({"role": "assistant", "content": MARK}).partition(MARK)
        if not found:
            raise _not_printed("the answer")
        return header

    @cached_property
    def _opens_thought(self) -> bool:
        return self._asked.rstrip().endswith(THINK)

    @cached_property
    def _skips_thought(self) -> bool:
        """Whether the prompt has passed the place for reasoning, as with thinking switched off."""
        goes_further = not self._header.startswith(self._asked) and not self._opens_thought
        return goes_further or self._asked.rstrip().endswith(END_THINK)

    def _assembled(self) -> str:
        """The reply from its parts, where the template's own does not fit or is not whole."""
        reasoning, content = self._parts
        mark = MARK if content else ""
        if reasoning is not None or not self._header.startswith(self._asked):
            native = self._after_prompt(self._with(_THOUGHT, mark)) or ""
            if native.lstrip().startswith(_THOUGHT) or (reasoning and _THOUGHT in native):
                return native.replace(_THOUGHT, reasoning or "").replace(MARK, content)
        if reasoning and self._skips_thought:
            raise ChatRefused(
                "The chat template's prompt switches thinking off, and the answer has reasoning. "
                "Switch it on with chat_template_kwargs, such as enable_thinking: true."
            )
        told = self._tail(self._with(None, mark))
        header = next(filter(told.startswith, (self._header, self._header.rstrip())), None)
        if header is None:
            raise ChatRefused("The chat template's answer does not go on from its own prompt.")
        body = told[len(header) :].replace(MARK, content)
        if self._opens_thought:
            return (reasoning or "") + f"\n{END_THINK}\n\n" + body
        lead = header[len(self._asked) :] if header.startswith(self._asked) else ""
        has_thought = reasoning is not None and not self._skips_thought and END_THINK not in lead
        return lead + (_thought(reasoning or "") if has_thought else "") + body

    def _thinks_twice(self, reply: str) -> bool:
        """Whether the template has put an empty thought before the answer's own."""
        own: int = self.answer["content"].count(END_THINK)
        in_field = any(self.answer.get(key) for key in REASONING_KEYS)
        return self._parts[0] is not None and reply.count(END_THINK) > own + in_field

    def _lost_from(self, reply: str) -> str | None:
        """The part of the answer that `reply` lacks. Templates may change spacing and quoting."""
        reasoning, content = self._parts
        calls = [call["function"] for call in self.answer.get("tool_calls") or ()]
        if reasoning == "" and END_THINK not in reply and not self._skips_thought:
            return "the empty thought"
        texts = {"text beside a tool call" if calls else "the answer": content}
        texts["the reasoning"] = reasoning or ""
        rest = _unspaced(reply)
        for what, text in sorted(texts.items(), key=lambda item: -len(item[1])):
            if (found := next((t for t in _spellings(text) if t in rest), None)) is None:
                return what
            rest = rest.replace(found, "", 1)
        values = leaves([[call["name"], call["arguments"]] for call in calls])
        stated = (str(value) for value in values if not isinstance(value, bool | None))
        for word, count in Counter(re.findall(r"\w+", " ".join(stated))).items():
            if max(map(rest.count, _spellings(word))) < count:
                return "several tool calls in one answer" if len(calls) > 1 else "the tool call"
        return None


def check_inputs(turns: Sequence[Turn]) -> None:
    """Refuse a chat with a message or a schema that is in the prompt of none of its answers."""
    missing = turns[-1].unprinted()
    for turn in reversed(turns[:-1]):
        if missing:
            also = turn.unprinted()
            missing = {n: w for n, w in missing.items() if n in also or n >= len(turn.earlier)}
    if missing:
        raise _not_printed(" or ".join(dict.fromkeys(missing.values())))


def _not_printed(what: str) -> ChatRefused:
    return ChatRefused(
        f"The chat template does not print {what}. Name one that does with `chat_template`."
    )


def _thought(reasoning: str) -> str:
    return f"{THINK}\n{reasoning.strip()}\n{END_THINK}\n\n"


def _unspaced(text: str) -> str:
    return "".join(text.split())


def _spellings(text: str) -> Iterator[str]:
    yield _unspaced(text)
    for only_ascii in (False, True):
        yield _unspaced(json.dumps(text.strip(), ensure_ascii=only_ascii)[1:-1])
