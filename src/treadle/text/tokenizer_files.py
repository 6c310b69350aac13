"""Finding a tokenizer's files, and reading the settings that lie beside them."""

import codecs
import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, processors

from treadle.errors import InputError
from treadle.files import read_json
from treadle.text import tiktoken_ranks
from treadle.text.sentencepiece_model import convert_sentencepiece

MAX_FILE_BYTES = 256 << 20
_NAMES = ("tokenizer.json", "tokenizer.model", "spiece.model")
_SUBFOLDERS = (".", "tokenizer", "model", "original")
HUB_PATTERNS = (
    *_NAMES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
)
# For a bare tokenizer.json, which does not say what its special tokens are for.
_USUAL_NAMES = {
    "bos": (tiktoken_ranks.BOS, "<s>", "<bos>"),
    "eos": (tiktoken_ranks.EOS, "<|endoftext|>", "</s>", "<eos>"),
}


def read_tokenizer(path: Path) -> tuple[Tokenizer, dict[str, Any]]:
    """The backend in a file or folder, and the other arguments of `Tokenizer`."""
    file = _find(path) if path.is_dir() else path
    backend, config = _read_backend(file)
    folder = file.parent
    config |= _optional_json(folder / "special_tokens_map.json")
    config |= _optional_json(folder / "tokenizer_config.json")
    model_config = _optional_json(folder / "config.json")
    settings: dict[str, Any] = {
        f"{role}_id": _role_id(role, backend, config, model_config)
        for role in ("bos", "eos", "pad", "unk")
    }
    stop_ids = [
        settings["eos_id"],
        *_id_list(config.get("stop_token_ids")),
        *_id_list(_optional_json(folder / "generation_config.json").get("eos_token_id")),
    ]
    settings["stop_ids"] = tuple(dict.fromkeys(_id_list(stop_ids)))
    settings["chat_template"] = _chat_template(folder, config)
    if config.get("add_bos_token") and settings["bos_id"] is not None:
        start_with(backend, settings["bos_id"])
    return backend, settings


def _find(folder: Path) -> Path:
    for subfolder in _SUBFOLDERS:
        for name in _NAMES:
            if (folder / subfolder / name).is_file():
                return folder / subfolder / name
    raise InputError(
        f"{folder} holds no tokenizer.json or tokenizer.model. Name the tokenizer's file, "
        "or make one with `treadle tokenizer`."
    )


def _content(file: Path) -> bytes:
    if file.stat().st_size > MAX_FILE_BYTES:
        raise InputError(
            f"{file} is over the limit of {MAX_FILE_BYTES >> 20} MiB for a tokenizer's files. "
            "Name a tokenizer.json, a tokenizer.model or their folder."
        )
    return file.read_bytes().removeprefix(codecs.BOM_UTF8)


def _read_backend(file: Path) -> tuple[Tokenizer, dict[str, Any]]:
    content = _content(file)
    if file.suffix == ".json" or content.startswith(b"{"):
        try:
            backend = Tokenizer.from_buffer(content)
        except ValueError as error:
            raise InputError(
                f"{file} is not a valid tokenizer.json ({error}). Copy it again."
            ) from error
        backend.no_truncation()
        backend.no_padding()
        return backend, {}
    if tiktoken_ranks.holds_ranks(content):
        return tiktoken_ranks.convert_ranks(content, file), {"add_bos_token": True}
    backend, roles = convert_sentencepiece(content, file)
    return backend, {"add_bos_token": True, **roles}


def _optional_json(path: Path) -> dict[str, Any]:
    settings = read_json(path) if path.is_file() else {}
    try:
        json.dumps(settings, ensure_ascii=False).encode()
    except UnicodeError as error:
        raise InputError(f"{path} holds half of a Unicode character. Copy it again.") from error
    return settings


def _id_list(value: Any) -> list[int]:
    values = value if isinstance(value, list) else [value]
    return [item for item in values if isinstance(item, int) and 0 <= item < 2**32]


def _role_id(
    role: str, backend: Tokenizer, config: dict[str, Any], model_config: dict[str, Any]
) -> int | None:
    token = config.get(f"{role}_token")
    if isinstance(token, dict):
        token = token.get("content")
    if isinstance(token, str):
        return backend.token_to_id(token)
    if "tokenizer_class" in config and (f"{role}_token" in config or "eos_token" in config):
        return None  # The settings are there, and name no such token.
    usual = [backend.token_to_id(name) for name in _USUAL_NAMES.get(role, ())]
    candidates = _id_list(model_config.get(f"{role}_token_id")) + _id_list(usual)
    return next((id_ for id_ in candidates if backend.id_to_token(id_) is not None), None)


def _chat_template(folder: Path, config: dict[str, Any]) -> str | None:
    template = config.get("chat_template")
    if isinstance(template, list):  # Several templates, by name.
        named = {
            item.get("name"): item.get("template") for item in template if isinstance(item, dict)
        }
        template = named.get("default")
    file = folder / "chat_template.jinja"
    if file.is_file():
        try:
            template = _content(file).decode().replace("\r\n", "\n")
        except UnicodeError as error:
            raise InputError(f"{file} is not UTF-8. Save it again as UTF-8.") from error
    return template if isinstance(template, str) else None


def start_with(backend: Tokenizer, bos_id: int) -> None:
    """Make `transformers` add BOS, which it does only if the post-processor says so."""
    if backend.encode("a").ids[:1] != [bos_id]:
        bos = backend.id_to_token(bos_id)
        backend.post_processor = processors.TemplateProcessing(
            single=[bos, "$A"], pair=[bos, "$A", bos, "$B:1"], special_tokens=[(bos, bos_id)]
        )
