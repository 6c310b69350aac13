"""A look at text or token files, as training reads them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from treadle.data.preparing.shard_writer import Encoder
from treadle.data.preparing.text_sources import open_tokens, source_files, text_parts
from treadle.data.tokens.manifest import TOKENIZER, find_manifest
from treadle.data.tokens.token_source import Text
from treadle.recipe.data import SourceSpec
from treadle.text.tokenizer import Tokenizer, load_tokenizer

_SAMPLE_TOKENS, _SEARCHED_TOKENS = 4096, 1 << 22


@dataclass(frozen=True)
class Inspection:
    kind: str
    count: int
    unit: str
    """What `count` counts: documents, or tokens where the files do not index their documents."""
    figures: dict[str, Any]
    samples: list[str] | list[list[int]]
    """The beginnings of the first documents. Without a tokenizer, token files give ids."""
    ids: list[list[int]] | None
    """The tokens of the samples, if a tokenizer is known."""


def inspect_text(spec: SourceSpec, tokenizer: Tokenizer | None, show: int) -> Inspection:
    parts = text_parts(spec)
    passages = (passage for part in parts for passage in part.passages())
    encoded = (
        Encoder.of(tokenizer, eos=tokenizer.eos_id is not None).encode_all(passages)
        if tokenizer
        else ((passage, []) for passage in passages)
    )
    samples: list[str] = []
    sample_ids = []
    count = text_bytes = tokens = 0
    for passage, ids in encoded:
        if passage.opens and count < show:
            samples.append(passage.text)
            sample_ids.append(ids)
        count += passage.opens
        text_bytes += len(passage.text.encode())
        tokens += len(ids)
    files = sum(len(part.files) for part in parts)
    figures = {"files": files, "text_bytes": text_bytes, "tokens": tokens or None}
    return Inspection(
        "text", count, "documents", figures, samples, sample_ids if tokenizer else None
    )


def inspect_tokens(spec: SourceSpec, tokenizer: Tokenizer | None, show: int) -> Inspection:
    files = source_files(spec)
    folder = next((path.parent for path in files if path.suffix in (".bin", ".idx")), None)
    manifest = find_manifest(folder) if folder else None
    if tokenizer is None and folder and manifest:
        tokenizer = load_tokenizer(folder / TOKENIZER)
    vocab_size, eos_id = (tokenizer.vocab_size, tokenizer.eos_id) if tokenizer else (None, None)
    if manifest and manifest.eos_id is not None and vocab_size:
        vocab_size = max(vocab_size, manifest.eos_id + 1)
    text = open_tokens(spec, tokenizer, vocab_size, eos_id)
    figures = {"files": len(text.files), "tokens": text.tokens, "dtype": text.files[0].dtype.name}
    count, unit = text.tokens, "tokens"
    if all(file.index for file in text.files):
        count, unit = min(filter(None, [_documents(text), spec.limit]), default=0), "documents"
    ids = list(islice(_document_beginnings(text), show))
    if tokenizer is None:
        return Inspection("tokens", count, unit, figures, ids, None)
    return Inspection("tokens", count, unit, figures, [tokenizer.decode(x) for x in ids], ids)


def _documents(text: Text) -> int:
    """A document that spans two shards is in both their indexes, and once in the manifest."""
    counted = {
        file.path: shard.documents
        for file in text.files
        if file.manifest
        for shard in file.manifest.shards
        if shard.name == file.path.stem
    }
    return sum(counted.get(f.path, f.index.documents) for f in text.files if f.index)


def _document_beginnings(text: Text) -> Iterator[list[int]]:
    ids, openings = text.read(0, min(text.tokens, _SEARCHED_TOKENS), with_documents=True)
    assert openings is not None
    for document in np.split(ids, openings[1:]):
        yield document[:_SAMPLE_TOKENS].tolist()
