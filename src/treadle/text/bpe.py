"""Training a byte-level BPE tokenizer."""

import json
import sys
from collections.abc import Iterable

from tokenizers import trainers

from treadle.errors import InputError
from treadle.text.byte_level import END_OF_TEXT, byte_level_backend, spell
from treadle.text.tokenizer import Tokenizer

SPECIAL_TOKENS = (END_OF_TEXT, "<|im_start|>", "<|im_end|>")
MIN_VOCAB_SIZE = 256 + len(SPECIAL_TOKENS)
MAX_VOCAB_SIZE = 1 << 22


def check_vocab_size(vocab_size: int) -> None:
    if not MIN_VOCAB_SIZE <= vocab_size <= MAX_VOCAB_SIZE:
        raise InputError(
            f"The vocabulary size must lie between {MIN_VOCAB_SIZE} (every byte and the special "
            f"tokens) and {MAX_VOCAB_SIZE:,}, not {vocab_size:,}."
        )


def learn_bpe(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """A tokenizer of `vocab_size` ids, or fewer if the texts run out of pairs to merge."""
    check_vocab_size(vocab_size)
    learner = byte_level_backend({}, [])
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size - len(SPECIAL_TOKENS),
        initial_alphabet=[spell(bytes([byte])) for byte in range(256)],
        max_token_length=128,
        show_progress=sys.stderr.isatty() and sys.stdout.isatty(),
    )
    learner.train_from_iterator(texts, trainer)
    model = json.loads(learner.to_str())["model"]
    backend = byte_level_backend(model["vocab"], map(tuple, model["merges"]))
    backend.add_special_tokens(list(SPECIAL_TOKENS))
    eos = backend.get_vocab()[END_OF_TEXT]
    return Tokenizer(backend, bos_id=eos, eos_id=eos, stop_ids=(eos,))
