"""From a chat's text to ids. Only the template can write a control token; a message cannot."""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property, lru_cache
from itertools import chain, pairwise
from typing import Any

import tokenizers

from treadle.text.messages import ChatRefused
from treadle.text.tokenizer import Tokenizer

# Unicode's last private characters. Some stand in for others, and the rest mark places in a text.
_FIRST_STAND_IN = 0x10F000
_RESERVED = re.compile("[\U0010f000-\U0010fffd]")
_REMEMBERED_PIECES = 4096
_ALIAS = "\U0010fffa{}\U0010fffa"


def any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of `texts`."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


class ChatTokens:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added = re.compile(any_of(tokenizer.added_tokens))
        self._special = re.compile(any_of(tokenizer.special_tokens))
        self._control = re.compile(f"(?=({any_of(tokenizer.control_tokens)}))")
        firsts = sorted({text[0] for text in tokenizer.control_tokens})
        self._stand_ins = {first: chr(_FIRST_STAND_IN + i) for i, first in enumerate(firsts)}
        self._restored = {ord(stand_in): first for first, stand_in in self._stand_ins.items()}
        # Text may be cut before these tokens, and nowhere else: it would gain a space, or merge.
        self._fences = {
            token.content
            for token in tokenizer.backend.get_added_tokens_decoder().values()
            if not (token.normalized or token.lstrip or token.single_word)
        }
        self._remembered = lru_cache(_REMEMBERED_PIECES)(self._encode_piece)

    def disarm(self, value: Any, allowed: Collection[str] = ()) -> Any:
        """`value` with a stand-in for the first character of all that spells a control token."""
        if isinstance(value, Mapping):
            return {self.disarm(key): self.disarm(item, allowed) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.disarm(item, allowed) for item in value]
        if not isinstance(value, str):
            return value
        if reserved := _RESERVED.search(value):
            raise ChatRefused(f"The chat holds the private character U+{ord(reserved[0]):X}.")
        pieces, done = [], 0
        for control in self._control.finditer(value):
            if control[1] not in allowed:
                pieces += [value[done : control.start()], self._stand_ins[control[1][0]]]
                done = control.start() + 1
        return "".join(pieces) + value[done:]

    def restore(self, text: str) -> str:
        return text.translate(self._restored)

    def encode(self, text: str) -> list[int]:
        """The ids of the whole text. The prompts of one chat share most of their pieces."""
        cuts = [m.start() for m in self._added.finditer(text) if m[0] in self._fences]
        pieces = (text[start:end] for start, end in pairwise([0, *cuts, len(text)]))
        return list(chain.from_iterable(map(self._remembered, pieces)))

    def _encode_piece(self, text: str) -> list[int]:
        if not _RESERVED.search(text):
            return _ids(self._tokenizer.backend, text)
        backend, real_ids = self._aliased
        ids = self._tokenizer.special_tokens
        text = self._special.sub(lambda token: _ALIAS.format(ids[token[0]]), text)
        return [real_ids.get(id_, id_) for id_ in _ids(backend, self.restore(text))]

    def encode_reply(self, prompt: str, reply: str) -> tuple[list[int], list[int]]:
        """The ids that the prompt has at inference, and those of a reply that goes on from them."""
        asked, whole = self.encode(prompt), self.encode(prompt + reply)
        if whole[: len(asked)] == asked:
            return asked, whole[len(asked) :]
        # Tokens would merge across the join, which a model that is given the prompt cannot do.
        cut = added.start() if (added := self._added.search(reply)) else len(reply)
        return asked, _ids(self._unspaced, self.restore(reply[:cut])) + self.encode(reply[cut:])

    @cached_property
    def _aliased(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """A backend that knows special tokens only by aliases, and the id that each alias means."""
        backend = tokenizers.Tokenizer.from_str(self._tokenizer.backend.to_str())
        backend.encode_special_tokens = True
        aliases = {
            id_: tokenizers.AddedToken(
                _ALIAS.format(id_),
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for id_, token in backend.get_added_tokens_decoder().items()
            if token.special
        }
        backend.add_tokens(list(aliases.values()))
        added = {token.content: id_ for id_, token in backend.get_added_tokens_decoder().items()}
        return backend, {added[alias.content]: id_ for id_, alias in aliases.items()}

    @cached_property
    def _unspaced(self) -> tokenizers.Tokenizer:
        """A backend for plain text that goes on from other text, and so gets no space in front."""
        rules = json.loads(self._tokenizer.backend.to_str())
        for stage in ("normalizer", "pre_tokenizer"):
            rules[stage] = json.loads(json.dumps(rules[stage]), object_hook=_without_prefix)
        backend = tokenizers.Tokenizer.from_str(json.dumps(rules))
        backend.encode_special_tokens = True
        return backend


def _ids(backend: tokenizers.Tokenizer, text: str) -> list[int]:
    return list(backend.encode(text, add_special_tokens=False).ids)


def _without_prefix(rule: dict[str, Any]) -> dict[str, Any]:
    if rule.get("type") == "Prepend":
        return {"type": "Sequence", "normalizers": []}
    off = {"prepend_scheme": "never", "add_prefix_space": False}
    return {key: off.get(key, value) for key, value in rule.items()}
