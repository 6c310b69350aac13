"""Chats as token ids. Training, evaluation and generation all get theirs here."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from treadle.errors import InputError
from treadle.text.chat_replies import Turn, check_inputs
from treadle.text.chat_style import ChatStyle
from treadle.text.chat_tokens import ChatTokens
from treadle.text.messages import NO_VARIABLES, ChatRefused, Message, Variables, is_learned
from treadle.text.tokenizer import Tokenizer

# Plain words and EOS, because a base model has never seen its vocabulary's chat tokens.
DEFAULT_TEMPLATE = (
    "{% if tools %}{{ '### Tools:\\n' }}"
    "{% for tool in tools %}{{ tool | tojson }}{{ '\\n' }}{% endfor %}{{ '\\n' }}"
    "{% endif %}"
    "{% for message in messages %}"
    "{{ '### ' + message['role'] | capitalize + ':\\n' + (message['content'] or '') | trim }}"
    "{% for call in message['tool_calls'] or [] %}"
    "{% if message['content'] or not loop.first %}{{ '\\n' }}{% endif %}"
    "{{ '<tool_call>{\"name\": \"' + call['function']['name'] + '\", \"arguments\": ' }}"
    "{{ call['function']['arguments'] | tojson }}{{ '}</tool_call>' }}"
    "{% endfor %}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}"
    "{{ '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)


@dataclass(frozen=True, slots=True)
class EncodedChat:
    ids: NDArray[np.int32]
    in_answer: NDArray[np.bool_]
    """Whether each token is part of an answer to learn, or the token that ends one."""


def ensure_chat_template(tokenizer: Tokenizer) -> Tokenizer:
    """The tokenizer, with the default template if it has none of its own."""
    if tokenizer.chat_template:
        return tokenizer
    if tokenizer.eos_id is None:
        raise InputError(
            "The tokenizer has neither a chat template nor an EOS token, so an answer could "
            "never end. Set eos_token in its tokenizer_config.json."
        )
    opens_with_bos = tokenizer.adds_bos or tokenizer.bos_id not in (None, tokenizer.eos_id)
    start = "{{ bos_token }}" if opens_with_bos else ""
    return tokenizer.with_chat_template(start + DEFAULT_TEMPLATE)


def prompt_ids(
    tokenizer: Tokenizer, messages: Sequence[Message], variables: Variables = NO_VARIABLES
) -> list[int]:
    """The chat so far, and the opening of the assistant's next turn."""
    return chat_format(tokenizer).prompt_ids(messages, variables)


def reply_stop_ids(tokenizer: Tokenizer) -> tuple[int, ...]:
    """The ids at which a reply is over, the template's end of turn first."""
    return chat_format(tokenizer).stop_ids()


def plain_ids(tokenizer: Tokenizer, text: str) -> list[int]:
    """A text that goes through no template, and so may spell its own control tokens."""
    ids, opening = tokenizer.encode_with_specials(text), tokenizer.opening_ids
    return ids if ids[: len(opening)] == opening else opening + ids


def encode_completion(tokenizer: Tokenizer, prompt: str, completion: str) -> EncodedChat:
    """As in TRL: one text and EOS, with the answer from where its ids leave the prompt's."""
    ids = plain_ids(tokenizer, prompt + completion)
    if tokenizer.eos_id is not None and ids[-1:] != [tokenizer.eos_id]:
        ids.append(tokenizer.eos_id)
    shared = os.path.commonprefix([plain_ids(tokenizer, prompt), ids])  # noqa: RUF071
    return EncodedChat(np.array(ids, np.int32), np.arange(len(ids)) >= len(shared))


@lru_cache(maxsize=4)
def chat_format(tokenizer: Tokenizer) -> "ChatFormat":
    return ChatFormat(ensure_chat_template(tokenizer))


class ChatFormat:
    """A tokenizer with its template."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._tokens = ChatTokens(tokenizer)
        self._usual = ChatStyle(tokenizer.chat_template or "", tokenizer)
        self._sources = [tokenizer.chat_template or "", *tokenizer.named_templates.values()]

    def prompt_text(self, messages: Sequence[Message], variables: Variables = NO_VARIABLES) -> str:
        return self._tokens.restore(self._prompt(messages, variables))

    def prompt_ids(
        self, messages: Sequence[Message], variables: Variables = NO_VARIABLES
    ) -> list[int]:
        return self._tokens.encode(self._prompt(messages, variables))

    def encode(
        self, messages: Sequence[Message], variables: Variables = NO_VARIABLES
    ) -> list[EncodedChat]:
        """Sequences in which each answer to learn is whole, after the ids of its own prompt.

        Answers share a sequence as long as each prompt goes on from the answer before it.
        """
        style, safe, variables = self._disarmed(messages, variables)
        learned = [index for index, message in enumerate(safe) if is_learned(message)]
        turns = [Turn(style, safe[:index], safe[index], variables) for index in learned]
        sequences: list[EncodedChat] = []
        ids: list[int] = []
        in_answer: list[bool] = []
        for index, turn in zip(learned, turns, strict=True):
            reply, rest = style.finish(turn.reply(), _next_role(safe, index))
            asked, answered = self._tokens.encode_reply(turn.prompt, reply)
            if asked[: len(ids)] != ids:
                sequences.append(_encoded(ids, in_answer))
                in_answer = []
            ids = asked + answered
            in_answer += [False] * (len(asked) - len(in_answer)) + [True] * len(answered)
        check_inputs(turns)
        after = self._tokens.encode_reply(style.ending.token, rest)[1] if rest else []
        return [*sequences, _encoded(ids + after, in_answer + [False] * len(after))]

    def stop_ids(self) -> tuple[int, ...]:
        end_of_turn = self._tokenizer.added_tokens.get(self._usual.ending.token)
        stops = [end_of_turn, self._tokenizer.eos_id, *self._tokenizer.stop_ids]
        return tuple(dict.fromkeys(stop for stop in stops if stop is not None))

    def knows(self, name: str) -> bool:
        """Whether the template could read a variable, or a message's key, of this name."""
        return any(re.search(rf"\b{re.escape(name)}\b", source) for source in self._sources)

    def prints(self, key: str, messages: Sequence[Message], variables: Variables) -> bool:
        """Whether a chat would be rendered otherwise if its messages lacked a key."""
        style, safe, variables = self._disarmed(messages, variables)
        without = [{k: value for k, value in m.items() if k != key} for m in safe]
        try:
            return len({style.render(one, variables, prompt=False) for one in (safe, without)}) > 1
        except ChatRefused:
            return True

    @cached_property
    def _for_tools(self) -> ChatStyle:
        source = self._tokenizer.named_templates.get("tool_use")
        return ChatStyle(source, self._tokenizer) if source else self._usual

    def _prompt(self, messages: Sequence[Message], variables: Variables) -> str:
        style, safe, variables = self._disarmed(messages, variables)
        return style.render(safe, variables, prompt=True)

    def _disarmed(
        self, messages: Sequence[Message], variables: Variables
    ) -> tuple[ChatStyle, list[Message], Variables]:
        style = self._for_tools if variables.get("tools") else self._usual

        def disarmed(keys: Variables, allowed: Collection[str] = ()) -> Message:
            return {
                k: v if k == "role" else self._tokens.disarm(v, allowed) for k, v in keys.items()
            }

        messages = style.with_bare_results(messages, variables)
        safe = [
            disarmed(m, style.answer_marks if m["role"] == "assistant" else ()) for m in messages
        ]
        return style, safe, disarmed(variables)


def _next_role(messages: Sequence[Message], index: int) -> str | None:
    if index + 1 < len(messages):
        return str(messages[index + 1]["role"])
    return "tool" if messages[index].get("tool_calls") else None


def _encoded(ids: list[int], in_answer: list[bool]) -> EncodedChat:
    return EncodedChat(np.array(ids, np.int32), np.array(in_answer, np.bool_))
