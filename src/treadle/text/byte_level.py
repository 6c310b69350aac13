"""Byte-level BPE: what `bytes`, trained tokenizers and tiktoken rank files have in common."""

from collections.abc import Iterable

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_PATTERN = LLAMA3_PATTERN.replace(r"\p{N}{1,3}", r"\p{N}")
END_OF_TEXT = "<|endoftext|>"
BYTES_EOS_ID = 256

# GPT-2's spelling of bytes: visible Latin-1 characters stand for themselves, and the other
# bytes take the characters from U+0100 on.
_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_SPELLING = {byte: 0x100 + order for order, byte in enumerate(_INVISIBLE)}


def spell(token: bytes) -> str:
    """A token as a byte-level vocabulary writes it."""
    return token.decode("latin-1").translate(_SPELLING)


def byte_level_backend(vocab: dict[str, int], merges: Iterable[tuple[str, str]]) -> Tokenizer:
    """A tokenizer that works as Llama 3's does, which llama.cpp knows as `llama-bpe`."""
    backend = Tokenizer(models.BPE(vocab, list(merges), ignore_merges=True))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(LLAMA3_PATTERN), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    return backend


def bytes_backend() -> Tokenizer:
    """The `bytes` tokenizer: each byte is its own id, and one more id ends a document."""
    backend = byte_level_backend({spell(bytes([byte])): byte for byte in range(256)}, [])
    backend.add_special_tokens([END_OF_TEXT])
    return backend
