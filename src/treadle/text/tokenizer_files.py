"""Finding a tokenizer's files, and putting them together as `AutoTokenizer` does."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, processors

from treadle.errors import InputError
from treadle.text import tiktoken_ranks
from treadle.text import tokenizer_classes as classes
from treadle.text.added_tokens import add_stated_tokens, numbered_tokens
from treadle.text.sentencepiece_model import convert_sentencepiece
from treadle.text.tokenizer_settings import ROLES, SIDE_FILES, SideFiles, file_content, token_text

WHOLE_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model")
VOCABULARY, MERGES = "vocab.json", "merges.txt"
HUB_PATTERNS = (*WHOLE_FILES, *SIDE_FILES)
_SUBFOLDERS = (".", "tokenizer", "model", "original")
# For a bare tokenizer.json, which does not say what its special tokens are for.
_USUAL_NAMES = {
    "bos": (tiktoken_ranks.BOS, "<s>", "<bos>"),
    "eos": (tiktoken_ranks.EOS, "<|endoftext|>", "</s>", "<eos>"),
}


def read_tokenizer(path: Path) -> tuple[Tokenizer, dict[str, Any]]:
    """The backend in a file or folder, and the other arguments of `Tokenizer`."""
    file = _find(path) if path.is_dir() else path
    side = SideFiles.read(file.parent)
    content = file_content(file)
    is_json = file.suffix == ".json" or content.startswith(b"{")
    is_whole = is_json and file.name != VOCABULARY
    roles: dict[str, str] = {}
    if is_json:
        backend = _from_json(content, file, side) if is_whole else _from_merges(file, side)
    else:
        backend, roles = _converted(content, file, side)
    classes.apply_class(backend, side)
    side = replace(side, config=roles | classes.default_tokens(backend, side) | side.config)
    size = backend.get_vocab_size()
    add_stated_tokens(backend, side, match_raw_text=not is_json and bool(backend.normalizer))
    side.name_unknown()

    ids = {f"{role}_id": _role_id(role, backend, side) for role in ROLES}
    if not is_whole:
        # Meta's files come without settings, and its models expect BOS.
        bos = side.config.get("add_bos_token", not is_json and not classes.declared_class(side))
        eos = side.config.get("add_eos_token")
        surround(backend, ids["bos_id"] if bos else None, ids["eos_id"] if eos else None)
    _name_unused_ends(backend, side, ids)
    stop_ids = [
        ids["eos_id"],
        *_id_list(side.config.get("stop_token_ids")),
        *_id_list(side.generation.get("eos_token_id")),
    ]
    templates = side.chat_templates()
    if templates and side.config.get("split_special_tokens"):
        raise InputError(
            f"{side.folder}: with split_special_tokens, the chat template could write no control "
            "token, which treadle does not implement. Set it to false in tokenizer_config.json."
        )
    return backend, ids | {
        "stop_ids": tuple(dict.fromkeys(_id_list(stop_ids))),
        "chat_template": templates.pop("default", None),
        "named_templates": templates,
        "settings": side.passed_on(),
        "from_side_files": tuple(map(backend.id_to_token, range(size, backend.get_vocab_size()))),
    }


def _find(folder: Path) -> Path:
    for subfolder in _SUBFOLDERS:
        for name in (*WHOLE_FILES, VOCABULARY):
            if (folder / subfolder / name).is_file():
                return folder / subfolder / name
    raise InputError(
        f"{folder} holds no tokenizer.json or tokenizer.model. Name the tokenizer's file, "
        "or make one with `treadle tokenizer`."
    )


def _from_json(content: bytes, file: Path, side: SideFiles) -> Tokenizer:
    try:
        backend = Tokenizer.from_buffer(content)
    except ValueError as error:
        raise InputError(
            f"{file} is not a valid tokenizer.json ({error}). Copy it again."
        ) from error
    backend.no_truncation()
    backend.no_padding()
    if getattr(backend.model, "dropout", None):
        side.warn(f"the BPE dropout of {file.name} is not used, so that a text keeps its ids.")
        backend.model.dropout = None
    return backend


def _from_merges(file: Path, side: SideFiles) -> Tokenizer:
    kind = classes.class_of(side)
    if kind not in (classes.GPT2, classes.QWEN):
        raise InputError(
            f"{file} does not say how text is split. Put the tokenizer.json beside it, or a "
            f"tokenizer_config.json whose tokenizer_class is {classes.GPT2} or {classes.QWEN}."
        )
    try:
        backend = Tokenizer(models.BPE.from_file(str(file), str(file.with_name(MERGES))))
    except Exception as error:  # The library raises no narrower type.
        raise InputError(f"Cannot read {file} with its {MERGES} ({error}).") from error
    classes.set_byte_level_rules(backend, kind, prefix=bool(side.config.get("add_prefix_space")))
    return backend


def _converted(content: bytes, file: Path, side: SideFiles) -> tuple[Tokenizer, dict[str, str]]:
    names = {id_: token.content for id_, token in numbered_tokens(side).items()}
    if tiktoken_ranks.holds_ranks(content):
        return tiktoken_ranks.convert_ranks(content, file, names), {}
    if classes.class_of(side) == classes.LLAMA:
        return convert_sentencepiece(content, file, symbols_are_added=True)
    return convert_sentencepiece(content, file, names, legacy=side.config.get("legacy", True))


def _id_list(value: Any) -> list[int]:
    values = value if isinstance(value, list) else [value]
    return [item for item in values if isinstance(item, int) and 0 <= item < 2**32]


def _role_id(role: str, backend: Tokenizer, side: SideFiles) -> int | None:
    config = side.config
    if token := token_text(config.get(f"{role}_token")):
        return backend.token_to_id(token)
    if role == "bos" and (opening := backend.encode("a")).special_tokens_mask[:1] == [1]:
        return int(opening.ids[0])
    if "tokenizer_class" in config and (f"{role}_token" in config or "eos_token" in config):
        return None  # The settings are there, and name no such token.
    usual = [backend.token_to_id(name) for name in _USUAL_NAMES.get(role, ())]
    candidates = _id_list(side.model.get(f"{role}_token_id")) + _id_list(usual)
    return next((id_ for id_ in candidates if backend.id_to_token(id_) is not None), None)


def _name_unused_ends(backend: Tokenizer, side: SideFiles, ids: dict[str, int | None]) -> None:
    encoded, stated = backend.encode("a").ids, side.config.get("add_bos_token")
    adds_bos = encoded[:1] == [ids["bos_id"]]
    if isinstance(stated, bool) and stated != adds_bos and ids["bos_id"] is not None:
        side.warn(
            "add_bos_token is not used: as in transformers 5, tokenizer.json decides, and it puts "
            f"{'BOS' if adds_bos else 'no BOS'} before a text."
        )
    if side.config.get("add_eos_token") or encoded[-1:] == [ids["eos_id"]]:
        side.warn("add_eos_token is not used: documents end as data.eos says, and prompts do not.")


def surround(backend: Tokenizer, bos_id: int | None, eos_id: int | None = None) -> None:
    """Have `transformers` add BOS and EOS, which it does only if the post-processor says so."""
    ends = {name: id_ for name, id_ in (("bos", bos_id), ("eos", eos_id)) if id_ is not None}
    if ends:
        before, after = (
            [backend.id_to_token(ends[n])] if n in ends else [] for n in ("bos", "eos")
        )
        single = [*before, "$A", *after]
        backend.post_processor = processors.TemplateProcessing(
            single=single,
            pair=[*single, *before, "$B:1", *after],
            special_tokens=[(backend.id_to_token(id_), id_) for id_ in {*ends.values()}],
        )
