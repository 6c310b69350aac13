"""Chats as token ids. Training, evaluation and generation all get theirs here."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import tokenizers
from numpy.typing import NDArray

from treadle.errors import InputError
from treadle.text.chat_sandbox import ChatTemplate
from treadle.text.tokenizer import Tokenizer

Message = Mapping[str, str]
"""`role` (system, user, assistant or tool) and `content`."""

# Plain words and EOS, because a base model has never seen its vocabulary's chat tokens.
DEFAULT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '### ' + message['role'] | capitalize + ':\\n' + message['content'] | trim }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}"
    "{{ '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)
_PRIVATE_USE = 0x10F000
_PLACEHOLDER = "\U0010fffd"


@dataclass(frozen=True, slots=True)
class EncodedChat:
    ids: NDArray[np.int32]
    in_answer: NDArray[np.bool_]
    """Whether each token is part of an assistant's answer, or the token that ends one."""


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
    return tokenizer.with_chat_template("{{ bos_token }}" * opens_with_bos + DEFAULT_TEMPLATE)


def prompt_ids(tokenizer: Tokenizer, messages: Sequence[Message]) -> list[int]:
    """The chat so far, and the opening of the assistant's next turn."""
    return chat_format(tokenizer).prompt_ids(messages)


def reply_stop_ids(tokenizer: Tokenizer) -> tuple[int, ...]:
    """The ids at which a reply is over, the template's end of turn first."""
    return chat_format(tokenizer).stop_ids()


@lru_cache(maxsize=4)
def chat_format(tokenizer: Tokenizer) -> "ChatFormat":
    return ChatFormat(ensure_chat_template(tokenizer))


class ChatFormat:
    """A tokenizer's template. Only the template can write a control token; a message cannot."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._template = ChatTemplate(tokenizer.chat_template or "")
        self._backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
        added = {t.content: i for i, t in self._backend.get_added_tokens_decoder().items()}
        named = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
        self._named = {k: self._backend.id_to_token(i) for k, i in named.items() if i is not None}
        self._turn_end = re.compile(rf"\s*({_any_of(added)})")
        self._special = re.compile(_any_of(tokenizer.special_tokens))
        # Special-looking text passes through the template with a stand-in for its first character.
        firsts = sorted({text[0] for text in tokenizer.special_tokens})
        self._stand_ins = {first: chr(_PRIVATE_USE + i) for i, first in enumerate(firsts)}
        self._restored = {ord(stand_in): first for first, stand_in in self._stand_ins.items()}

    def prompt_ids(self, messages: Sequence[Message]) -> list[int]:
        return self._tokenize(self._render(self._disarm(messages), prompt=True))[0]

    def encode(self, messages: Sequence[Message]) -> EncodedChat:
        safe = self._disarm(messages)
        text = self._render(safe)
        answers = []
        for turn, message in enumerate(safe):
            if message["role"] == "assistant":
                start, end = self._answer_span(safe, turn, text)
                if closing := self._turn_end.match(text, end):
                    end = closing.end()
                elif turn == len(safe) - 1:  # Without an end to learn, replies would never stop.
                    text = text[:end] + (self._named.get("eos_token") or "")
                    end = len(text)
                answers.append((start, end))
        ids, offsets = self._tokenize(text)
        begins, ends = np.array(offsets, dtype=np.int64).reshape(-1, 2).T
        in_answer = np.zeros(len(ids), dtype=np.bool_)
        for start, end in answers:
            in_answer |= (ends > start) & (begins < end)
        return EncodedChat(np.array(ids, dtype=np.int32), in_answer)

    def stop_ids(self) -> tuple[int, ...]:
        chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _PLACEHOLDER}]
        closing = self._turn_end.match(self._render(chat).rpartition(_PLACEHOLDER)[2])
        end_of_turn = [self._backend.token_to_id(closing[1])] if closing else []
        stops = [*end_of_turn, self._tokenizer.eos_id, *self._tokenizer.stop_ids]
        return tuple(dict.fromkeys(stop for stop in stops if stop is not None))

    def _render(self, messages: Sequence[Message], *, prompt: bool = False) -> str:
        return self._template.render(messages, add_generation_prompt=prompt, **self._named)

    def _answer_span(self, messages: list[Message], turn: int, text: str) -> tuple[int, int]:
        """Where one answer lies in the whole chat's text.

        Searching for the answer would fail: templates trim and rewrite it, and a question may
        hold the same words. What stays when the answer is replaced is its surroundings.
        """
        probe = [*messages[:turn], {"role": "assistant", "content": _PLACEHOLDER}]
        before, found, after = self._render(probe + messages[turn + 1 :]).rpartition(_PLACEHOLDER)
        if not found or not text.endswith(after):
            raise InputError(
                "The model's chat template does not print each answer in one place, so the "
                "tokens to train on cannot be found. Use a model with another template."
            )
        # An answer begins where generation does, which takes in an empty <think> block.
        prompt = self._render(messages[:turn], prompt=True) if turn else before
        shared = prompt if text.startswith(prompt) else os.path.commonprefix([before, text])  # noqa: RUF071
        return len(shared), len(text) - len(after)

    def _disarm(self, messages: Sequence[Message]) -> list[Message]:
        def disarmed(text: str) -> str:
            while self._special.search(text):
                text = self._special.sub(lambda m: self._stand_ins[m[0][0]] + m[0][1:], text)
            return text

        return [{"role": m["role"], "content": disarmed(m["content"])} for m in messages]

    def _tokenize(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Ids, and the characters that each covers."""
        has_stand_ins = any(stand_in in text for stand_in in self._stand_ins.values())
        ids: list[int] = []
        offsets: list[tuple[int, int]] = []
        for start, end, is_text in self._pieces(text) if has_stand_ins else [(0, len(text), False)]:
            self._backend.encode_special_tokens = is_text
            piece = text[start:end].translate(self._restored) if is_text else text[start:end]
            encoding = self._backend.encode(piece, add_special_tokens=False)
            ids += encoding.ids
            offsets += [(start + left, start + right) for left, right in encoding.offsets]
        return ids, offsets

    def _pieces(self, text: str) -> Iterator[tuple[int, int, bool]]:
        position = 0
        for special in self._special.finditer(text):
            yield position, special.start(), True
            yield special.start(), special.end(), False
            position = special.end()
        yield position, len(text), True


def _any_of(texts: Mapping[str, int]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"
