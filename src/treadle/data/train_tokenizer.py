"""Training a tokenizer on files."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from treadle.console import note, warn
from treadle.data.data_files import DataFile
from treadle.data.inputs import Inputs, file_stamps
from treadle.data.memos import version_of
from treadle.data.preparing.documents import read_passages, text_files
from treadle.data.survey import survey
from treadle.errors import InputError
from treadle.files import json_sha256, read_manifest, write_json
from treadle.locks import folder_lock
from treadle.ownership import is_manifest, require_free, set_aside
from treadle.tables.formats import DEFAULTS, ReadOptions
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
    options: ReadOptions = DEFAULTS,
    max_characters: int = DEFAULT_CHARACTERS,
) -> Tokenizer:
    """Train a byte-level BPE tokenizer into `out`, unless this very one is there."""
    check_vocab_size(vocab_size)
    found = survey(inputs, options, outside=out)
    if found.holds_tokens:
        raise InputError(f"{found.name} holds token files, and a tokenizer learns from text.")
    files = text_files(found)
    paths = [file.path for file in files]
    signature = json_sha256(
        [version_of(paths, None, partly_read=True), vocab_size, vars(options), max_characters]
    )
    # Older records know the files by their names, sizes and times.
    stamped = json_sha256([file_stamps(paths), vocab_size, options.field, max_characters])
    record = out / _RECORD
    if not is_manifest(record, FORMAT, "inputs"):
        require_free(out, [_RECORD, *_SAVED], "a tokenizer that treadle trained")
    with folder_lock(out):
        if (out / "tokenizer.json").exists():
            if read_manifest(record, FORMAT).get("inputs") not in (signature, stamped):
                raise InputError(
                    f"{out} holds a tokenizer from other files or settings, which token files "
                    "and models may rely on. Choose another folder, or delete this one."
                )
            note(f"{out} is already trained.")
            return load_tokenizer(out)
        tokenizer = learn_bpe(_sample(files, options, max_characters), vocab_size)
        if tokenizer.vocab_size < vocab_size:
            warn(f"The text is enough for only {tokenizer.vocab_size:,} of {vocab_size:,} tokens.")
        write_json(record, {"format_version": FORMAT, "inputs": signature})
        for name in _SAVED:
            set_aside(out / name)
        tokenizer.save(out)
    return tokenizer


def _sample(files: Sequence[DataFile], options: ReadOptions, budget: int) -> Iterator[str]:
    """All the text, or if that exceeds the budget, the start of each file by its size."""
    sizes = [file.path.stat().st_size for file in files]
    remaining_bytes, left = sum(sizes), budget
    for file, size in zip(files, sizes, strict=True):
        leave = left - left * size // max(remaining_bytes, 1)
        remaining_bytes -= size
        for passage in read_passages([file], options):
            if left <= leave:
                break
            left -= len(passage.text)
            yield passage.text
    if left == budget:
        raise InputError(f"{files[0].path} holds no text.")
