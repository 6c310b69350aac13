"""The messages of a chat, in the form that `apply_chat_template` takes."""

import json
import re
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any

from treadle.errors import InputError

Message = Mapping[str, Any]
"""`role` (system, user, assistant or tool) and `content`. An answer may also have reasoning,
`tool_calls`, and `weight: 0` if it is not to be learned."""
Variables = Mapping[str, Any]
"""What a template is given beside the messages, such as `tools` and `enable_thinking`."""
NO_VARIABLES: Variables = MappingProxyType({})

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
THINK, END_THINK = "<think>", "</think>"
# Models whose prompt opens the thought write only its end.
_INLINE_REASONING = re.compile(rf"\s*(?:{THINK})?(.*?){END_THINK}\n*(.*)", re.DOTALL)


class ChatRefused(InputError):
    """The template cannot express this chat, though it may do for others."""


def is_learned(message: Message) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight") != 0)


def with_reasoning_aliases(message: Message) -> Message:
    """A message with its reasoning under both usual names, as transformers passes it on."""
    reasoning = next((message[key] for key in REASONING_KEYS if message.get(key)), None)
    return (
        {"thinking": reasoning, **message, "reasoning_content": reasoning} if reasoning else message
    )


def split_reasoning(answer: Message) -> tuple[str | None, str]:
    """An answer's reasoning, from a field or from within its content, and the rest."""
    content = answer["content"] or ""
    for key in REASONING_KEYS:
        if answer.get(key):
            return answer[key], content
    if END_THINK in content and (inline := _INLINE_REASONING.fullmatch(content)):
        return inline[1].strip(), inline[2]
    return None, content


def message_text(message: Message) -> str:
    """A message for people to read: the content, with the reasoning and the calls."""
    thoughts = [f"{THINK}{message[key]}{END_THINK}" for key in REASONING_KEYS if message.get(key)]
    calls = [json.dumps(c["function"], ensure_ascii=False) for c in message.get("tool_calls", ())]
    return "\n".join(filter(None, [*thoughts[:1], message["content"], *calls]))


def leaves(value: Any) -> Iterator[Any]:
    """The keys and the plain values inside lists and objects."""
    if isinstance(value, Mapping | list | tuple):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from leaves(item)
    else:
        yield value
