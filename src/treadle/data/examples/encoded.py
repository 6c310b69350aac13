"""Examples as tokens, kept in the cache so that only the first process pays for them."""

import json
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from treadle.data.examples.example import Example
from treadle.errors import InputError
from treadle.files import atomic_file, json_sha256
from treadle.text.chat import (
    EncodedChat,
    chat_format,
    encode_completion,
    ensure_chat_template,
    plain_ids,
)
from treadle.text.messages import ChatRefused
from treadle.text.tokenizer import Tokenizer

FORMAT_VERSION = 3
"""Rises whenever an example would get other tokens."""

Encoded = list[EncodedChat] | str
"""An example's sequences, or why the template cannot express it."""


def encode_examples(
    examples: Sequence[Example], tokenizer: Tokenizer, cache: Path | None = None
) -> list[Encoded]:
    if cache is None or not examples:
        return [_encode(example, tokenizer) for example in examples]
    templates = [ensure_chat_template(tokenizer).chat_template, dict(tokenizer.named_templates)]
    tokens = [tokenizer.named_tokens, tokenizer.control_tokens, tokenizer.stop_ids]
    # As text, because a template prints a call's arguments in their order.
    rows = [json.dumps(example.as_row()) for example in examples]
    key = [FORMAT_VERSION, tokenizer.cache_key, tokenizer.opening_ids, tokens, templates, rows]
    path = cache / "examples" / f"{json_sha256(key)}.npz"
    with suppress(OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile):
        return _load(path)
    encoded = encode_examples(examples, tokenizer)
    with suppress(OSError):  # A cache that cannot be written costs only time.
        _save(path, encoded)
    return encoded


def _encode(example: Example, tokenizer: Tokenizer) -> Encoded:
    chat = chat_format(tokenizer)
    if example.is_plain and example.task:
        return _as_prompt(plain_ids(tokenizer, example.messages[0]["content"]))
    if example.is_plain:
        return [encode_completion(tokenizer, *(turn["content"] for turn in example.messages))]
    try:
        if example.task:
            return _as_prompt(chat.prompt_ids(example.messages[:-1], example.variables))
        return chat.encode(example.messages, example.variables)
    except ChatRefused as reason:
        return str(reason)
    except InputError as error:
        raise InputError(f"{example.place}: {error}") from error


def _as_prompt(ids: list[int]) -> Encoded:
    return [EncodedChat(np.array(ids, np.int32), np.zeros(len(ids), np.bool_))]


def _save(path: Path, encoded: Sequence[Encoded]) -> None:
    chats = [chat for item in encoded if not isinstance(item, str) for chat in item]
    if not chats:
        return
    counts = [item if isinstance(item, str) else len(item) for item in encoded]
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(path) as scratch, scratch.open("wb") as file:
        np.savez(
            file,
            ids=np.concatenate([chat.ids for chat in chats]),
            in_answer=np.concatenate([chat.in_answer for chat in chats]),
            ends=np.cumsum([len(chat.ids) for chat in chats]),
            counts_or_reasons=np.frombuffer(json.dumps(counts).encode(), np.uint8),
        )


def _load(path: Path) -> list[Encoded]:
    with np.load(path, allow_pickle=False) as stored:
        cuts = stored["ends"][:-1]
        ids, in_answer = np.split(stored["ids"], cuts), np.split(stored["in_answer"], cuts)
        counts = json.loads(stored["counts_or_reasons"].tobytes())
    chats = map(EncodedChat, ids, in_answer)
    return [count if isinstance(count, str) else list(islice(chats, count)) for count in counts]
