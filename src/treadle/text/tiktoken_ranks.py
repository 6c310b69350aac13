"""tiktoken rank files, as Meta ships Llama 3's tokenizer: base64 bytes and a rank on each line."""

import base64
import re
from collections.abc import Mapping
from pathlib import Path

from tokenizers import Tokenizer

from treadle.errors import InputError
from treadle.text.byte_level import byte_level_backend, spell

BOS, EOS = "<|begin_of_text|>", "<|end_of_text|>"
_NAMED_SPECIALS = [
    BOS,
    EOS,
    "<|reserved_special_token_0|>",
    "<|reserved_special_token_1|>",
    "<|finetune_right_pad_id|>",
    "<|reserved_special_token_2|>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|python_tag|>",
]
_SPECIALS = _NAMED_SPECIALS + [f"<|reserved_special_token_{number}|>" for number in range(3, 248)]
_LINE = re.compile(rb"([A-Za-z0-9+/]+={0,2}) +(\d{1,9})\s*")


def holds_ranks(content: bytes) -> bool:
    return _LINE.fullmatch(content.partition(b"\n")[0]) is not None


def convert_ranks(content: bytes, path: Path, names: Mapping[int, str]) -> Tokenizer:
    """The ranks with Llama 3's split pattern, and its special tokens unless there are `names`."""
    ranks = {}
    for number, line in enumerate(content.splitlines(), 1):
        match = _LINE.fullmatch(line)
        if match and len(match[1]) % 4 == 0:
            ranks[spell(base64.b64decode(match[1]))] = int(match[2])
        elif line.strip():
            raise InputError(f"{path}, line {number}: expected base64 bytes, a space and a rank.")
    has_every_byte = all(spell(bytes([byte])) in ranks for byte in range(256))
    if not has_every_byte or sorted(ranks.values()) != list(range(len(ranks))):
        raise InputError(f"{path} lacks some ranks or single bytes. Download it again.")
    backend = byte_level_backend(ranks, merges_by_priority(ranks))
    if not names:
        backend.add_special_tokens(_SPECIALS)
    return backend


def merges_by_priority(priorities: dict[str, int]) -> list[tuple[str, str]]:
    """Every way to join two tokens into a third, the lowest priority of the result first.

    tiktoken and SentencePiece rank tokens, where `tokenizers` ranks pairs.
    """
    joins = sorted(
        (priority, priorities[token[:cut]], token[:cut], token[cut:])
        for token, priority in priorities.items()
        for cut in range(1, len(token))
        if token[:cut] in priorities and token[cut:] in priorities
    )
    return [(left, right) for _, _, left, right in joins]
