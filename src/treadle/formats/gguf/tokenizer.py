"""A tokenizer as GGUF metadata.

llama.cpp does not run a tokenizer's own rules. It has built-in ones, which a file names, so a
tokenizer is exported only if its rules are among them.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from gguf import GGUFWriter, TokenType

from treadle.console import warn
from treadle.errors import InputError
from treadle.formats.gguf.start import text_start, warn_about_plain_text
from treadle.text.byte_level import LLAMA3_PATTERN, QWEN_PATTERN
from treadle.text.tokenizer import Tokenizer

_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN_PATTERN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_O200K_PATTERN = _TEKKEN_PATTERN.replace(f"{_LOWER}+|", f"{_LOWER}+{_ENDING}|").replace(
    r"*|\p{N}|", rf"*{_ENDING}|\p{{N}}{{1,3}}|"
)
# How text is split, and whether a word that is a token skips the merges: llama.cpp's name for it.
_SPLITTERS = {
    (("gpt2",), False): "gpt-2",
    (("digits", "gpt2"), False): "smollm",
    ((LLAMA3_PATTERN,), True): "llama-bpe",
    ((LLAMA3_PATTERN,), False): "dbrx",
    ((QWEN_PATTERN,), False): "qwen2",
    ((_TEKKEN_PATTERN,), True): "tekken",
    ((_O200K_PATTERN,), True): "gpt-4o",
    ((_O200K_PATTERN,), False): "gpt-4o",
}
# The known patterns match all of a text, so removing what they do not match removes nothing.
_KEEPING_MATCHES = (("Isolated", False), ("Isolated", True), ("Removed", True))
_SPACE = "▁"
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_IDLE_MERGE = "ĀĀ ĀĀ"  # llama.cpp insists on one merge. Alone, this one can never apply.
_Step = dict[str, Any]


def add_tokenizer(
    writer: GGUFWriter, tokenizer: Tokenizer, rows: int, stop_ids: Sequence[int]
) -> None:
    """Describe the tokenizer, with one token for each of the embedding's `rows`."""
    rules = json.loads(tokenizer.backend.to_str())
    model = rules["model"]
    steps = [*_steps(rules["normalizer"]), *_steps(rules["pre_tokenizer"])]
    if model["type"] != "BPE":
        raise _refusal(f"it is a {model['type']} model, not BPE")
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
    tokens = [f"[PAD{id_}]" for id_ in range(rows)]
    types = [TokenType.CONTROL if id_ in stop_ids else TokenType.UNUSED for id_ in range(rows)]
    byte_level = any(step["type"] == "ByteLevel" for step in steps)
    for token, id_ in model["vocab"].items():
        is_byte = not byte_level and _BYTE_TOKEN.fullmatch(token)
        tokens[id_], types[id_] = token, TokenType.BYTE if is_byte else TokenType.NORMAL
    for added in rules["added_tokens"]:
        # Gemma lists its runs of spaces here too. llama.cpp would print an added token's marks.
        if set(added["content"]) == {_SPACE} and added["content"] in model["vocab"]:
            continue
        tokens[added["id"]] = added["content"]
        types[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    if byte_level:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_splitter(rules))
        writer.add_token_merges([" ".join(pair) for pair in merges] or [_IDLE_MERGE])
    else:
        _add_sentencepiece_rules(writer, model, steps, tokens, merges)
    if changes := [step["type"] for step in _steps(rules["normalizer"]) if not _marks_spaces(step)]:
        warn(
            f"The tokenizer normalizes text ({', '.join(changes)}) and llama.cpp does not. They "
            "agree on text that is normalized already."
        )
    if tokenizer.unk_id is not None and not byte_level:
        types[tokenizer.unk_id] = TokenType.UNKNOWN
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    _add_roles(writer, tokenizer, stop_ids)
    start = text_start(tokenizer)
    warn_about_plain_text(tokenizer, start)
    writer.add_add_bos_token(start.bos)
    writer.add_add_space_prefix(start.space)


def _steps(stage: _Step | None) -> Iterator[_Step]:
    """The steps of a normalizer or pre-tokenizer, with sequences flattened."""
    if stage is not None and stage["type"] == "Sequence":
        for inner in stage.get("normalizers") or stage.get("pretokenizers") or ():
            yield from _steps(inner)
    elif stage is not None:
        yield stage


def _splitter(rules: dict[str, Any]) -> str:
    splits = []
    for step in _steps(rules["pre_tokenizer"]):
        if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            splits += ["gpt2"] if step["use_regex"] else []
        elif step["type"] == "Digits" and step["individual_digits"]:
            splits.append("digits")
        elif step["type"] == "Split" and (step["behavior"], step["invert"]) in _KEEPING_MATCHES:
            splits.append(step["pattern"].get("Regex"))
        else:
            raise _refusal(f"llama.cpp lacks its pre-tokenizer step {json.dumps(step)}")
    name = _SPLITTERS.get((tuple(splits), bool(rules["model"].get("ignore_merges"))))
    if name is None:
        raise _refusal(f"llama.cpp does not split text by {splits}")
    return name


def _add_sentencepiece_rules(
    writer: GGUFWriter, model: _Step, steps: list[_Step], tokens: list[str], merges: list[list[str]]
) -> None:
    if not model["byte_fallback"] or not any(map(_marks_spaces, steps)):
        raise _refusal("it is neither byte-level BPE nor SentencePiece BPE with byte fallback")
    # llama.cpp joins the neighbours whose result scores highest: the earliest merge's.
    ranks: dict[str, int] = {}
    for left, right in merges:
        ranks.setdefault(left + right, len(ranks))
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_scores([-float(ranks.get(token, len(ranks))) for token in tokens])


def _marks_spaces(step: _Step) -> bool:
    return _SPACE in (step.get("prepend"), step.get("content"), step.get("replacement"))


def _add_roles(writer: GGUFWriter, tokenizer: Tokenizer, stop_ids: Sequence[int]) -> None:
    # EOS goes first because templates print it. All three roles end generation in llama.cpp.
    stops = [id_ for id_ in dict.fromkeys([tokenizer.eos_id, *stop_ids]) if id_ is not None]
    roles = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    if not stops:  # llama.cpp would stop at token 11, whatever that is.
        raise _refusal("it names no EOS token")
    if len(stops) > len(roles):
        warn(f"GGUF holds three stop tokens, so the ids {stops[len(roles) :]} are left out.")
    for add, id_ in zip(roles, stops, strict=False):
        add(id_)
    writer.add_bos_token_id(stops[0] if tokenizer.bos_id is None else tokenizer.bos_id)
    writer.add_add_eos_token(False)
    if tokenizer.unk_id is not None:
        writer.add_unk_token_id(tokenizer.unk_id)
    if tokenizer.pad_id is not None:
        writer.add_pad_token_id(tokenizer.pad_id)
    templates = {"default": tokenizer.chat_template, **tokenizer.named_templates}
    writer.add_chat_template([{"name": n, "template": t} for n, t in templates.items() if t])


def _refusal(reason: str) -> InputError:
    return InputError(
        f"llama.cpp would not tokenize as this model's tokenizer does: {reason}. "
        "Export the model with --format hf."
    )
