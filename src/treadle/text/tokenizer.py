"""One tokenizer type, whatever kind of file it came from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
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
from treadle.text.tokenizer_files import HUB_PATTERNS, read_tokenizer, start_with

# The fingerprint holds this text's ids instead of the normalizer's and pre-tokenizer's settings,
# whose spelling changes between versions of `tokenizers`.
_PROBE = (
    "It's 1234567.89;  WE'VE  paid\tcamelCase_x(y)!\r\n\n   \u00e9 e\u0301 \ufb01 \uff21 日本語 🙂 "
)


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

    @cached_property
    def vocab_size(self) -> int:
        """One more than the highest id."""
        return int(max(self.backend.get_vocab().values())) + 1

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        added = self.backend.get_added_tokens_decoder()
        return {token.content: id_ for id_, token in sorted(added.items()) if token.special}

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
        """Equal for tokenizers that give text the same ids, whatever their EOS or template."""
        merges = loads(self._json)["model"].get("merges")
        return json_sha256([self.backend.get_vocab(), merges, self.encode(_PROBE)])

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
        return replace(self, chat_template=template)

    def with_bos(self, adds_bos: bool) -> Self:
        """A tokenizer that does or does not start a prompt with BOS, in every runtime."""
        if adds_bos == self.adds_bos or self.bos_id is None:
            return self
        backend = tokenizers.Tokenizer.from_str(dumps(loads(self._json) | {"post_processor": None}))
        if adds_bos:
            start_with(backend, self.bos_id)
        return replace(self, backend=backend)

    def save(self, folder: Path) -> None:
        """Write the files that `transformers` 4 and 5 load."""
        roles = {"bos": self.bos_id, "eos": self.eos_id, "pad": self.pad_id, "unk": self.unk_id}
        config: dict[str, Any] = {
            # The generic class uses tokenizer.json as it is; a family's class would rebuild it.
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
            "add_bos_token": self.adds_bos,
            "stop_token_ids": list(self.stop_ids),
        }
        for role, id_ in roles.items():
            if id_ is not None:
                config[f"{role}_token"] = self.backend.id_to_token(id_)
        if self.chat_template is not None:
            config["chat_template"] = self.chat_template
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / "tokenizer_config.json", config)
        write_text(folder / "tokenizer.json", self._json)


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
        path = hub.snapshot(name, HUB_PATTERNS, revision)
        commit = path.name
    elif not path.exists():
        raise InputError(
            f"The tokenizer {name} does not exist. Give a folder, a file, a hub id or `bytes`."
        )
    backend, settings = read_tokenizer(path)
    return Tokenizer(backend, revision=commit, **settings)
