"""Tokenizing passages into one shard, on all cores and in constant memory."""

import hashlib
from array import array
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from treadle.data.preparing.passages import Passage
from treadle.data.tokens.manifest import Shard, write_keys
from treadle.data.tokens.megatron import token_type, write_index
from treadle.errors import InputError
from treadle.files import atomic_file
from treadle.text.tokenizer import Tokenizer

_BATCH_CHARACTERS = 1 << 19
_BATCH_PASSAGES = 4096
_BATCHES_IN_FLIGHT = 3  # The tokenizer's threads stay busy while Python reads and writes.


@dataclass(frozen=True)
class Encoder:
    """A tokenizer, and the ids that go around each document."""

    tokenizer: Tokenizer
    bos_id: int | None
    eos_id: int | None

    @classmethod
    def of(
        cls, tokenizer: Tokenizer, *, bos: bool = False, eos: bool = True, eos_id: int | None = None
    ) -> "Encoder":
        eos_id = tokenizer.eos_id if eos_id is None else eos_id
        if bos and tokenizer.bos_id is None:
            raise InputError("The tokenizer has no BOS token. Turn `bos` off.")
        if eos and eos_id is None:
            raise InputError("The tokenizer has no EOS token. Give `eos_id`, or turn `eos` off.")
        if eos_id is not None and not 0 <= eos_id < 2**31:
            raise InputError(f"eos_id must be a token's id, not {eos_id}.")
        return cls(tokenizer, tokenizer.bos_id if bos else None, eos_id if eos else None)

    @property
    def dtype(self) -> np.dtype[Any]:
        return token_type(max(self.tokenizer.vocab_size, (self.eos_id or 0) + 1))

    def encode(self, passages: list[Passage]) -> list[list[int]]:
        """Ids that, joined, are those of the whole documents."""
        # Some tokenizers put a space before any text. A lead-in takes it, and is dropped again.
        leads = ["" if p.opens else "a" if p.text[0] == " " else "\n" for p in passages]
        texts = [lead + passage.text for lead, passage in zip(leads, passages, strict=True)]
        *encoded, after_word, after_line = self.tokenizer.encode_batch([*texts, "a", "\n"])
        for ids, lead, passage in zip(encoded, leads, passages, strict=True):
            if lead:
                lead_ids = after_word if lead == "a" else after_line
                merged = ids[: len(lead_ids)] != lead_ids
                ids[:] = self.tokenizer.encode(passage.text) if merged else ids[len(lead_ids) :]
            elif self.bos_id is not None:
                ids.insert(0, self.bos_id)
            if passage.closes and self.eos_id is not None:
                ids.append(self.eos_id)
        return encoded

    def encode_all(self, passages: Iterable[Passage]) -> Iterator[tuple[Passage, list[int]]]:
        pending: deque[tuple[list[Passage], Future[list[list[int]]]]] = deque()
        with ThreadPoolExecutor(_BATCHES_IN_FLIGHT - 1) as pool:
            for batch in _batches(passages):
                pending.append((batch, pool.submit(self.encode, batch)))
                if len(pending) == _BATCHES_IN_FLIGHT:
                    done, encoded = pending.popleft()
                    yield from zip(done, encoded.result(), strict=True)
            for done, encoded in pending:
                yield from zip(done, encoded.result(), strict=True)


def write_shard(folder: Path, name: str, passages: Iterable[Passage], encoder: Encoder) -> Shard:
    dtype = encoder.dtype
    digest = hashlib.sha256()
    document_lengths, passage_lengths, keys = array("q"), array("Q"), bytearray()
    documents = text_bytes = 0
    with atomic_file(folder / f"{name}.bin") as scratch, scratch.open("wb", 1 << 20) as file:
        for passage, ids in encoder.encode_all(passages):
            tokens = array(dtype.char, ids)
            file.write(tokens)
            digest.update(tokens)
            if passage.opens or not document_lengths:
                document_lengths.append(0)
            document_lengths[-1] += len(ids)
            passage_lengths.append(len(ids))
            text = passage.text.encode()
            keys += hashlib.sha256(text.strip()).digest()[:8]
            documents += passage.opens
            text_bytes += len(text)
        with atomic_file(folder / f"{name}.idx") as index:
            write_index(index, document_lengths, dtype)
        with atomic_file(folder / f"{name}.keys") as table:
            write_keys(table, np.frombuffer(keys, "<u8"), np.array(passage_lengths, np.uint64))
    return Shard(name, documents, sum(document_lengths), text_bytes, digest.hexdigest())


def _batches(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    batch, characters = [], 0
    for passage in passages:
        batch.append(passage)
        characters += len(passage.text)
        if characters >= _BATCH_CHARACTERS or len(batch) == _BATCH_PASSAGES:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
