"""A source's examples as rows of tokens, and an account of what is left out."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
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
_REWRITTEN = "an answer has several turns, and the template rewrites the earlier ones"


@dataclass(frozen=True, slots=True)
class TokenizedExample:
    """One row. A chat has several where the template rewrites its earlier turns."""

    example: Example
    ids: NDArray[np.int32]
    """Up to the last trained token, and cut to fit a row. Empty if no answer is left."""
    trained: NDArray[np.bool_]
    length: int
    """The positions that the whole example needs."""
    rejected: "TokenizedExample | None" = None
    """A pair's other row."""

    @property
    def sides(self) -> tuple["TokenizedExample", ...]:
        return (self, self.rejected) if self.rejected else (self,)


def tokenize(
    reading: Reading, tokenizer: Tokenizer, seq_len: int, token_cache: Path | None = None
) -> tuple[Reading, list[TokenizedExample]]:
    """The rows, and the reading with what the template refuses or does not know."""
    examples, unusable = [], list(reading.unusable)
    items: list[TokenizedExample] = []
    sides = [side for example in reading.examples for side in example.sides]
    encoded = iter(encode_examples(sides, tokenizer, token_cache))
    for example in reading.examples:
        own = list(islice(encoded, len(example.sides)))
        chats = [chat for side in own if not isinstance(side, str) for chat in side]
        if reason := next((side for side in own if isinstance(side, str)), None):
            unusable.append((example.place, reason[0].lower() + reason[1:].removesuffix(".")))
        elif example.rejected and len(chats) > 2:
            unusable.append((example.place, _REWRITTEN))
        else:
            examples.append(example)
            items += (_fit_pair if example.rejected else _fit)(example, chats, seq_len)
    unused = reading.unused + Counter(_unknown_names(examples, tokenizer))
    return replace(reading, examples=examples, unusable=unusable, unused=unused), items


def _fit(
    example: Example, chats: Sequence[EncodedChat], seq_len: int
) -> Iterator[TokenizedExample]:
    for chat in chats:
        if example.task:  # A prompt is whole, or left out.
            end = len(chat.ids) if len(chat.ids) <= seq_len else 0
            yield TokenizedExample(example, chat.ids[:end], chat.in_answer[:end], len(chat.ids))
            continue
        trained = chat.in_answer | example.trains_all
        trained[:1] = False  # Nothing comes before the first token to predict it from.
        last = int(np.flatnonzero(trained).max(initial=0))
        # The last token is only a target, so a row of seq_len positions holds one token more.
        end = int(np.flatnonzero(trained[: seq_len + 1]).max(initial=-1)) + 1
        yield TokenizedExample(example, chat.ids[:end], trained[:end], last)


def _fit_pair(
    example: Example, chats: Sequence[EncodedChat], seq_len: int
) -> Iterator[TokenizedExample]:
    if example.is_plain:  # One answer may merge with the prompt's last token, and the other not.
        start = min(int(chat.in_answer.argmax()) for chat in chats)
        chats = [EncodedChat(chat.ids, np.arange(len(chat.ids)) >= start) for chat in chats]
    chosen, rejected = _fit(example, chats, seq_len)
    if not len(rejected.ids):
        chosen = replace(chosen, ids=rejected.ids, trained=rejected.trained)
    yield replace(chosen, length=max(chosen.length, rejected.length), rejected=rejected)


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
