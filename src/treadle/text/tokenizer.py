"""One tokenizer type, whatever kind of file it came from."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from json import dumps, loads
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers
from numpy.typing import NDArray

from treadle import hub
from treadle.errors import InputError
from treadle.files import json_sha256, write_json, write_text
from treadle.text import byte_level
from treadle.text import tokenizer_files as files
from treadle.text.tokenizer_classes import PROBE
from treadle.text.tokenizer_settings import (
    ROLES,
    TOKENIZER_CONFIG,
    listed_tokens,
    token_text,
    warn_once,
)

_LOOKS_LIKE_CONTROL = re.compile(r"<[|\uff5c].*[|\uff5c]>")
_PLACEHOLDERS = ("image_token", "audio_token", "video_token")


@dataclass(frozen=True, eq=False)
class Tokenizer:
    backend: tokenizers.Tokenizer
    bos_id: int | None = None
    eos_id: int | None = None
    pad_id: int | None = None
    unk_id: int | None = None
    stop_ids: tuple[int, ...] = ()
    """The ids that end generation, EOS first."""
    chat_template: str | None = None
    revision: str | None = None
    """The hub commit that it came from."""
    named_templates: Mapping[str, str] = field(default_factory=dict)
    """Further chat templates. transformers takes `tool_use` for a chat that has tools."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The rest of tokenizer_config.json, which a saved copy keeps."""
    from_side_files: tuple[str, ...] = ()
    """The last tokens, which the vocabulary's own file lacks."""

    @cached_property
    def vocab_size(self) -> int:
        """One more than the highest id."""
        return int(max(self.backend.get_vocab().values())) + 1

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        added = self.backend.get_added_tokens_decoder()
        return {token.content: id_ for id_, token in sorted(added.items()) if token.special}

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        """The tokens that are matched whole before the text is split, special or not."""
        added = self.backend.get_added_tokens_decoder()
        return {token.content: id_ for id_, token in sorted(added.items())}

    @cached_property
    def control_tokens(self) -> dict[str, int]:
        """The special tokens that frame chats and documents, which no message may write.

        The others are markup, such as a `<cite>` that the user added.
        """
        framing = {self.bos_id, self.eos_id, self.pad_id, self.unk_id, *self.stop_ids}
        templates = " ".join([self.chat_template or "", *self.named_templates.values()])
        listed = listed_tokens(dict(self.settings))
        return {
            text: id_
            for text, id_ in self.special_tokens.items()
            if id_ in framing
            or text in templates
            # A template may also put a token together, as in '<|' + role + '|>'.
            or (_LOOKS_LIKE_CONTROL.fullmatch(text) and text not in listed)
        }

    @cached_property
    def named_tokens(self) -> dict[str, str]:
        """`bos_token`, `pad_token` and the like, as a chat template knows them."""
        extra = self.settings.get("extra_special_tokens")
        stated = {**self.settings, **(extra if isinstance(extra, dict) else {})}
        named = {key: token_text(value) for key, value in stated.items() if key.endswith("_token")}
        for role in ROLES:
            if (id_ := getattr(self, f"{role}_id")) is not None:
                named[f"{role}_token"] = self.backend.id_to_token(id_)
        return {key: text for key, text in named.items() if text}

    @cached_property
    def adds_bos(self) -> bool:
        """Whether `transformers` starts a text with BOS, so that the model expects one."""
        return bool(self.backend.encode("a").ids[:1] == [self.bos_id])

    @property
    def opening_ids(self) -> list[int]:
        """What comes before a prompt's own tokens."""
        return [self.bos_id] if self.adds_bos and self.bos_id is not None else []

    @cached_property
    def fingerprint(self) -> str:
        """A hash that is equal for tokenizers with the same ids, whatever their EOS or template."""
        # A text's ids stand for the rules, whose spelling changes between versions of `tokenizers`.
        merges = loads(self._json)["model"].get("merges")
        return json_sha256([self.backend.get_vocab(), merges, self.encode(PROBE)])

    @cached_property
    def cache_key(self) -> str:
        """A hash that changes with every rule, also with those that `fingerprint` misses."""
        rules = loads(self._json)
        return json_sha256(
            [rules[key] for key in ("added_tokens", "normalizer", "pre_tokenizer", "model")]
        )

    def added_from(self, first_id: int) -> list[str]:
        """The added tokens with this id or a higher one."""
        return [text for text, id_ in self.added_tokens.items() if id_ >= first_id]

    def extends(self, other: "Tokenizer") -> bool:
        """Whether this is `other`, but for tokens that were added to it."""
        known = other.backend.get_vocab()
        added = [text for text in self.added_tokens if text not in known]
        return self.without(added).fingerprint == other.fingerprint

    @cached_property
    def _json(self) -> str:
        return str(self.backend.to_str())

    @cached_property
    def _plain(self) -> tokenizers.Tokenizer:
        # A copy, because flipping the switch on `backend` would not be safe between threads.
        plain = tokenizers.Tokenizer.from_str(self._json)
        plain.encode_special_tokens = True
        return plain

    def encode(self, text: str) -> list[int]:
        """The ids of `text` and nothing else. Text that looks like a special token stays text."""
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """`encode` for many texts, on all cores."""
        encodings = self._plain.encode_batch_fast(list(texts), add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def encode_with_specials(self, text: str) -> list[int]:
        """The ids of a text in which special tokens are meant as such, as in a rendered chat."""
        return list(self.backend.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: Sequence[int] | NDArray[Any], *, skip_special: bool = False) -> str:
        """The text of `ids`. An id beyond the vocabulary has none."""
        return str(self.backend.decode([int(id_) for id_ in ids], skip_special_tokens=skip_special))

    def token_bytes(self) -> NDArray[np.int64]:
        """How many bytes of UTF-8 each id stands for; 0 for special tokens."""
        is_byte_level = "ByteLevel" in str(loads(self._json)["decoder"])
        lengths = np.zeros(self.vocab_size, np.int64)
        for piece, id_ in self.backend.get_vocab(with_added_tokens=False).items():
            if is_byte_level:
                lengths[id_] = len(piece)
            elif len(piece) == 6 and piece.startswith("<0x") and piece.endswith(">"):
                lengths[id_] = 1
            else:
                lengths[id_] = len(piece.replace("▁", " ").encode())
        for id_, token in self.backend.get_added_tokens_decoder().items():
            lengths[id_] = 0 if token.special else len(token.content.encode())
        return lengths

    def with_chat_template(self, template: str | None) -> Self:
        """The one template for all chats, also for those with tools."""
        others = dict(self.named_templates)
        if self.chat_template not in (None, template):
            others.pop("tool_use", None)
        return replace(self, chat_template=template, named_templates=others)

    def with_bos(self, adds_bos: bool) -> Self:
        """A tokenizer that does or does not start a prompt with BOS, in every runtime."""
        if adds_bos == self.adds_bos or self.bos_id is None:
            return self
        backend = self._edited(post_processor=None)
        files.surround(backend, self.bos_id if adds_bos else None)
        return replace(self, backend=backend)

    def with_tokens(self, texts: Sequence[str], control: Collection[str] = ()) -> "Tokenizer":
        """A tokenizer in which each of `texts` is one token, wherever a text spells it.

        New ones take the next ids. Those in `control` can be written only by a chat template.
        """
        if not texts:
            return self
        added = loads(self._json)["added_tokens"]
        backend = self._edited(
            added_tokens=[
                token | {"special": token["content"] in control}
                if token["content"] in texts
                else token
                for token in added
            ]
        )
        new = [text for text in texts if text not in self.added_tokens]
        backend.add_tokens(
            [tokenizers.AddedToken(text, normalized=False, special=text in control) for text in new]
        )
        listed = [*(self.settings.get("additional_special_tokens") or ()), *texts]
        settings = {**self.settings, "additional_special_tokens": [*dict.fromkeys(listed)]}
        values = {item.name: getattr(self, item.name) for item in fields(self)}
        values |= {"backend": backend, "settings": settings}
        return Tokenizer(**values)  # Not a subclass, whose shortcuts would miss the new tokens.

    def within(self, rows: int) -> Self:
        """The tokenizer less the added tokens beyond `rows`, if it can do without them.

        The small Gemma 3 models have no row for their tokenizer's special token for images.
        """
        surplus = self.added_from(rows)
        needed = f"{self.named_tokens.get('eos_token')} {self.chat_template}"
        optional = {*self.from_side_files, *self.special_tokens}
        if not surplus or any(text in needed or text not in optional for text in surplus):
            return self
        warn_once(
            f"The model has no row for {', '.join(surplus[:5])}, so that stays ordinary text."
        )
        return self.without(surplus)

    def less_placeholders(self, rows: int) -> Self:
        """`within`, if all tokens beyond `rows` stand for images or sound, which text never has."""
        placeholders = {self.named_tokens.get(key) for key in _PLACEHOLDERS}
        is_spare = set(self.added_from(rows)) <= placeholders & self.special_tokens.keys()
        return self.within(rows) if is_spare else self

    def without(self, texts: Collection[str]) -> Self:
        """A tokenizer that lacks these added tokens, which must be its last."""
        if not texts:
            return self
        kept = [t for t in loads(self._json)["added_tokens"] if t["content"] not in texts]
        gone = {self.added_tokens[text] for text in texts}
        roles = {f"{role}_id": None for role in ROLES if getattr(self, f"{role}_id") in gone}
        changes: dict[str, Any] = roles | {
            "backend": self._edited(added_tokens=kept),
            "stop_ids": tuple(id_ for id_ in self.stop_ids if id_ not in gone),
            "settings": _unnamed(self.settings, list(texts)),
            "from_side_files": tuple(text for text in self.from_side_files if text not in texts),
        }
        return replace(self, **changes)

    def _edited(self, **rules: Any) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(dumps(loads(self._json) | rules))

    def save(self, folder: Path) -> None:
        """Write the files that `transformers` 4 and 5 load."""
        config: dict[str, Any] = {
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
            **self.settings,
            # The generic class uses tokenizer.json as it is; a family's class would rebuild it.
            "tokenizer_class": "PreTrainedTokenizerFast",
            "add_bos_token": self.adds_bos,
            "stop_token_ids": list(self.stop_ids),
            **{f"{role}_token": self.named_tokens.get(f"{role}_token") for role in ROLES},
        }
        if getattr(self.backend.pre_tokenizer, "add_prefix_space", False):
            config["add_prefix_space"] = True  # Or transformers 4 would switch it off.
        templates = {"default": self.chat_template, **self.named_templates}
        if self.named_templates:
            config["chat_template"] = [
                {"name": n, "template": t} for n, t in templates.items() if t
            ]
        elif self.chat_template is not None:
            config["chat_template"] = self.chat_template
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / TOKENIZER_CONFIG, config)
        write_text(folder / "tokenizer.json", self._json)


def _unnamed(value: Any, tokens: list[str]) -> Any:
    """Settings without any mention of `tokens`, which would add them again."""
    if isinstance(value, Mapping):
        return {key: _unnamed(item, tokens) for key, item in value.items() if item not in tokens}
    return [item for item in value if item not in tokens] if isinstance(value, list) else value


class _ByteTokenizer(Tokenizer):
    """Gives the same ids as its backend, many times faster."""

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [list(text.encode()) for text in texts]


def load_tokenizer(name: str | PathLike[str], revision: str | None = None) -> Tokenizer:
    """`bytes`, a hub id, a tokenizer file, or a folder that holds one (a run's too)."""
    if name == "bytes":
        eos = byte_level.BYTES_EOS_ID
        return _ByteTokenizer(byte_level.bytes_backend(), bos_id=eos, eos_id=eos, stop_ids=(eos,))
    path, commit = Path(name).expanduser(), None
    if isinstance(name, str) and hub.is_hub_id(name):
        path = hub.snapshot(name, files.HUB_PATTERNS, revision)
        commit = path.name
        if not any((path / file).exists() for file in files.WHOLE_FILES):
            hub.snapshot(name, [files.VOCABULARY, files.MERGES], commit)
    elif not path.exists():
        raise InputError(
            f"The tokenizer {name} does not exist. Give a folder, a file, a hub id or `bytes`."
        )
    backend, settings = files.read_tokenizer(path)
    return Tokenizer(backend, revision=commit, **settings)
