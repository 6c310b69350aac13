"""A source's examples as rows of tokens, and an account of what is left out."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from treadle.data.examples.encoded import encode_examples
from treadle.data.examples.example import Example
from treadle.data.examples.reading import Reading
from treadle.text.chat import EncodedChat, chat_format
from treadle.text.messages import REASONING_KEYS
from treadle.text.tokenizer import Tokenizer

# Whether these are printed is checked for each row. An id only pairs a result with its call.
_USUAL_KEYS = {"role", "content", "weight", "tool_calls", "tool_call_id", *REASONING_KEYS}


@dataclass(frozen=True, slots=True)
class TokenizedExample:
    """One row. A chat has several where the template rewrites its earlier turns."""

    example: Example
    ids: NDArray[np.int32]
    """Up to the last trained token, and cut to fit a row. Empty if no answer is left."""
    trained: NDArray[np.bool_]
    length: int
    """The positions that the whole example needs."""


def tokenize(
    reading: Reading, tokenizer: Tokenizer, seq_len: int, token_cache: Path | None = None
) -> tuple[Reading, list[TokenizedExample]]:
    """The rows, and the reading with what the template refuses or does not know."""
    examples, unusable = [], list(reading.unusable)
    items: list[TokenizedExample] = []
    encoded = encode_examples(reading.examples, tokenizer, token_cache)
    for example, chats in zip(reading.examples, encoded, strict=True):
        if isinstance(chats, str):
            unusable.append((example.place, chats[0].lower() + chats[1:].removesuffix(".")))
        else:
            examples.append(example)
            items += _fit(example, chats, seq_len)
    unused = reading.unused + Counter(_unknown_names(examples, tokenizer))
    return replace(reading, examples=examples, unusable=unusable, unused=unused), items


def _fit(
    example: Example, chats: Sequence[EncodedChat], seq_len: int
) -> Iterator[TokenizedExample]:
    for chat in chats:
        trained = chat.in_answer | example.trains_all
        trained[:1] = False  # Nothing comes before the first token to predict it from.
        last = int(np.flatnonzero(trained).max(initial=0))
        # The last token is only a target, so a row of seq_len positions holds one token more.
        end = int(np.flatnonzero(trained[: seq_len + 1]).max(initial=-1)) + 1
        yield TokenizedExample(example, chat.ids[:end], trained[:end], last)


def _unknown_names(examples: Sequence[Example], tokenizer: Tokenizer) -> Iterator[str]:
    chat = chat_format(tokenizer)
    knows = cache(chat.knows)
    printed: set[str] = set()
    for example in examples:
        keys = dict.fromkeys(
            key
            for message in example.messages
            for key in message
            if key not in _USUAL_KEYS and (key, message["role"]) != ("name", "tool")
        )
        for key in (key for key in keys if key not in printed):
            if knows(key) and chat.prints(key, example.messages, example.variables):
                printed.add(key)
            else:
                yield f"the messages' key {key[:60]!r}"
        names = (name for name in example.variables if not knows(name))
        yield from (f"{name[:60]!r} in chat_template_kwargs" for name in names)
