"""Training a tokenizer on files."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from treadle.console import note, warn
from treadle.data.documents import check_field_applies, read_passages
from treadle.data.inputs import Inputs, expand_paths, file_stamps
from treadle.data.token_files import holds_tokens
from treadle.errors import InputError
from treadle.files import json_sha256, read_manifest, write_json
from treadle.locks import folder_lock
from treadle.ownership import is_manifest, require_free, set_aside
from treadle.text.bpe import check_vocab_size, learn_bpe
from treadle.text.tokenizer import Tokenizer, load_tokenizer

FORMAT = 1
DEFAULT_CHARACTERS = 2_000_000_000
_RECORD = "training.json"
_SAVED = ("tokenizer.json", "tokenizer_config.json")


def train_tokenizer(
    inputs: Inputs,
    vocab_size: int,
    out: Path,
    *,
    field: str | None = None,
    max_characters: int = DEFAULT_CHARACTERS,
) -> Tokenizer:
    """Train a byte-level BPE tokenizer into `out`, unless this very one is there."""
    check_vocab_size(vocab_size)
    files = expand_paths(inputs, outside=out)
    if holds_tokens(files):
        raise InputError(f"{files[0]}: these are token files, and a tokenizer learns from text.")
    check_field_applies(files, field)
    signature = json_sha256([file_stamps(files), vocab_size, field, max_characters])
    record = out / _RECORD
    if not is_manifest(record, FORMAT, "inputs"):
        require_free(out, [_RECORD, *_SAVED], "a tokenizer that treadle trained")
    with folder_lock(out):
        if (out / "tokenizer.json").exists():
            if read_manifest(record, FORMAT).get("inputs") != signature:
                raise InputError(
                    f"{out} holds a tokenizer from other files or settings, which token files "
                    "and models may rely on. Choose another folder, or delete this one."
                )
            note(f"{out} is already trained.")
            return load_tokenizer(out)
        tokenizer = learn_bpe(_sample(files, field, max_characters), vocab_size)
        if tokenizer.vocab_size < vocab_size:
            warn(f"The text is enough for only {tokenizer.vocab_size:,} of {vocab_size:,} tokens.")
        write_json(record, {"format_version": FORMAT, "inputs": signature})
        for name in _SAVED:
            set_aside(out / name)
        tokenizer.save(out)
    return tokenizer


def _sample(files: Sequence[Path], field: str | None, budget: int) -> Iterator[str]:
    """All the text, or if that exceeds the budget, the start of each file by its size."""
    sizes = [path.stat().st_size for path in files]
    remaining_bytes, left = sum(sizes), budget
    for path, size in zip(files, sizes, strict=True):
        leave = left - left * size // max(remaining_bytes, 1)
        remaining_bytes -= size
        for passage in read_passages([path], field, among_others=len(files) > 1):
            if left <= leave:
                break
            left -= len(passage.text)
            yield passage.text
    if left == budget:
        raise InputError(f"{files[0]} holds no text.")
