"""The files beside a tokenizer: its settings, further tokens and chat templates."""

import codecs
import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

from treadle.console import warn
from treadle.errors import InputError
from treadle.files import read_json

MAX_FILE_BYTES = 256 << 20
TOKENIZER_CONFIG = "tokenizer_config.json"
ROLES = ("bos", "eos", "pad", "unk")
TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
SIDE_FILES = (
    TOKENIZER_CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "config.json",
    "generation_config.json",
)
# Once read, these are part of the backend or of `Tokenizer`'s fields.
_CONSUMED = {
    *("add_bos_token", "add_eos_token", "add_prefix_space", "added_tokens_decoder", "legacy"),
    *("chat_template", "split_special_tokens", "stop_token_ids", "tokenizer_class"),
    *(f"{role}_token" for role in ROLES),
}
# These say how and from where the files were once loaded.
_OF_LOADING = {
    *("_commit_hash", "backend", "fast", "from_slow", "is_local", "local_files_only"),
    *("name_or_path", "special_tokens_map_file", "tokenizer_file", "vocab_file", "merges_file"),
}
# These change no text's ids: they are about batches, decoding and other programs.
_WITHOUT_EFFECT = {
    *("clean_up_tokenization_spaces", "errors", "spaces_between_special_tokens", "vocab_size"),
    *("max_len", "max_length", "model_max_length", "model_input_names", "processor_class"),
    *("pad_to_multiple_of", "pad_token_type_id", "padding_side", "stride", "truncation_side"),
    *("truncation_strategy", "response_schema", "response_template", "use_default_system_prompt"),
}
# Passed on, these would have transformers tokenize in another way than training did.
_NEVER_PASSED_ON = {"auto_map", "fix_mistral_regex", "init_inputs"}
NO_CODE = {"AutoTokenizer": ["", ""]}
"""An `auto_map` that names nothing."""

warn_once = cache(warn)  # One command loads a tokenizer several times.


@dataclass(frozen=True)
class SideFiles:
    folder: Path
    config: dict[str, Any]
    """tokenizer_config.json, together with special_tokens_map.json."""
    added_ids: dict[str, Any]
    """added_tokens.json."""
    model: dict[str, Any]
    generation: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> Self:
        config = _optional_json(folder / TOKENIZER_CONFIG)
        names = _optional_json(folder / "special_tokens_map.json")
        if "added_tokens_decoder" in config:  # It has superseded the other two files.
            roles = {key: names[key] for role in ROLES if (key := f"{role}_token") in names}
            config, added_ids = roles | config, {}
        else:
            config, added_ids = config | names, _optional_json(folder / "added_tokens.json")
        model = _optional_json(folder / "config.json")
        generation = _optional_json(folder / "generation_config.json")
        return cls(folder, config, added_ids, model, generation)

    def chat_templates(self) -> dict[str, str]:
        """The chat templates by name. The usual one is "default"."""
        stated = self.config.get("chat_template")
        if isinstance(stated, list):
            stated = {t.get("name"): t.get("template") for t in stated if isinstance(t, dict)}
        named = stated if isinstance(stated, dict) else {"default": stated}
        files = {file.stem: file for file in self.folder.glob("additional_chat_templates/*.jinja")}
        if (default := self.folder / "chat_template.jinja").is_file():
            named, files["default"] = {}, default
        named |= {name: read_template(file) for name, file in sorted(files.items())}
        return {str(name): text for name, text in named.items() if isinstance(text, str)}

    def passed_on(self) -> dict[str, Any]:
        """The settings that a saved copy keeps as they are."""
        left_out = _CONSUMED | _OF_LOADING | _NEVER_PASSED_ON
        kept = {key: value for key, value in self.config.items() if key not in left_out}
        # A token's own settings are in the backend, and only some spellings of them load.
        for key, value in kept.items():
            if key in TOKEN_LISTS and isinstance(value, list):
                kept[key] = [token_text(token) for token in value]
            elif key.endswith("_token"):
                kept[key] = token_text(value)
        # transformers 4 reads a list only under the older key.
        if isinstance(kept.get("extra_special_tokens"), list):
            listed = [*kept.pop("extra_special_tokens"), *listed_tokens(kept)]
            kept["additional_special_tokens"] = [*dict.fromkeys(filter(None, listed))]
        return kept

    def name_unknown(self) -> None:
        known = _CONSUMED | _OF_LOADING | _WITHOUT_EFFECT | {*TOKEN_LISTS}
        stated = (key for key, value in self.config.items() if value and value != NO_CODE)
        if unknown := [key for key in stated if key not in known and not key.endswith("_token")]:
            self.warn(f"treadle does not use {', '.join(unknown)}.")

    def warn(self, message: str) -> None:
        warn_once(f"{self.folder / TOKENIZER_CONFIG}: {message}")


def token_text(token: Any) -> str | None:
    """The text of a token, which settings give either bare or in an object."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) and text else None


def listed_tokens(config: dict[str, Any]) -> list[Any]:
    """The special tokens without a role."""
    lists = (config.get(key) for key in TOKEN_LISTS)
    values = ([*value.values()] if isinstance(value, dict) else value for value in lists)
    return [token for value in values if isinstance(value, list) for token in value]


def file_content(file: Path) -> bytes:
    if file.stat().st_size > MAX_FILE_BYTES:
        raise InputError(
            f"{file} is over the limit of {MAX_FILE_BYTES >> 20} MiB for a tokenizer's files. "
            "Name a tokenizer.json, a tokenizer.model or their folder."
        )
    return file.read_bytes().removeprefix(codecs.BOM_UTF8)


def read_template(file: Path) -> str:
    try:
        return file_content(file).decode().replace("\r\n", "\n")
    except UnicodeError as error:
        raise InputError(f"{file} is not UTF-8. Save it again as UTF-8.") from error


def _optional_json(path: Path) -> dict[str, Any]:
    settings = read_json(path) if path.is_file() else {}
    try:
        json.dumps(settings, ensure_ascii=False).encode()
    except UnicodeError as error:
        raise InputError(f"{path} holds half of a Unicode character. Copy it again.") from error
    return settings
