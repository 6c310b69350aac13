"""Examples as tokens, kept in the cache so that only the first process pays for them."""

import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from treadle.data.examples.reading import Example
from treadle.errors import InputError
from treadle.files import atomic_file, json_sha256
from treadle.text.chat import EncodedChat, chat_format, ensure_chat_template
from treadle.text.tokenizer import Tokenizer

FORMAT_VERSION = 1


def encode_examples(
    examples: Sequence[Example], tokenizer: Tokenizer, cache: Path | None = None
) -> list[EncodedChat]:
    if cache is None or not examples:
        return [_encode(example, tokenizer) for example in examples]
    template = [ensure_chat_template(tokenizer).chat_template, tokenizer.bos_id, tokenizer.eos_id]
    chats = [example.messages for example in examples]
    key = [FORMAT_VERSION, tokenizer.fingerprint, tokenizer.special_tokens, template, chats]
    path = cache / "examples" / f"{json_sha256(key)}.npz"
    with suppress(OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile):
        return _load(path)
    encoded = encode_examples(examples, tokenizer)
    with suppress(OSError):  # A cache that cannot be written costs only time.
        _save(path, encoded)
    return encoded


def _encode(example: Example, tokenizer: Tokenizer) -> EncodedChat:
    chat = chat_format(tokenizer)
    try:
        return chat.encode(example.messages)
    except InputError as error:
        raise InputError(f"{example.place}: {error}") from error


def _save(path: Path, encoded: Sequence[EncodedChat]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(path) as scratch, scratch.open("wb") as file:
        np.savez(
            file,
            ids=np.concatenate([chat.ids for chat in encoded]),
            in_answer=np.concatenate([chat.in_answer for chat in encoded]),
            ends=np.cumsum([len(chat.ids) for chat in encoded]),
        )


def _load(path: Path) -> list[EncodedChat]:
    with np.load(path, allow_pickle=False) as stored:
        cuts = stored["ends"][:-1]
        ids, in_answer = np.split(stored["ids"], cuts), np.split(stored["in_answer"], cuts)
    return list(map(EncodedChat, ids, in_answer))
