"""The embeddings on disk. A shard that exists is complete, and is never computed again."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save

from treadle.console import note
from treadle.data.preparing.documents import Document
from treadle.errors import InputError
from treadle.files import atomic_file
from treadle.tables.cells import find_column

SHARD_DOCUMENTS = 2048
Embed = Callable[[list[str]], NDArray[np.float32]]


def embed_documents(
    documents: Iterable[Document], folder: Path, embed: Embed, score_field: str | None
) -> int:
    """Write the shards that are missing, and return the number of documents."""
    folder.mkdir(exist_ok=True)
    count, remaining, told = 0, iter(documents), time.monotonic()
    while chunk := list(islice(remaining, SHARD_DOCUMENTS)):
        path = _shard(folder, count // SHARD_DOCUMENTS)
        count += len(chunk)
        if path.exists():
            continue
        scores = np.array([_score(document, score_field) for document in chunk])
        vectors = embed([document.text for document in chunk]).astype(np.float16)
        with atomic_file(path) as scratch:
            scratch.write_bytes(save({"vectors": vectors, "scores": scores}))
        if time.monotonic() - told > 10:
            note(f"Embedded {count:,} documents.")
            told = time.monotonic()
    return count


def shard_paths(folder: Path, documents: int) -> Iterator[Path]:
    return (_shard(folder, index) for index in range(math.ceil(documents / SHARD_DOCUMENTS)))


def load_vectors(shard: Path) -> NDArray[np.float32]:
    return load_file(shard)["vectors"].astype(np.float32)


def load_scores(shard: Path) -> NDArray[np.float64]:
    return load_file(shard)["scores"]


def _shard(folder: Path, index: int) -> Path:
    return folder / f"{index:06}.safetensors"


def _score(document: Document, field: str | None) -> float:
    if field is None:
        return 0.0
    record = document.record
    value = record.get(find_column(record, field) or field)
    try:
        score = float(str(value))
    except ValueError:
        score = math.nan
    if not math.isfinite(score):
        raise InputError(
            f"{document.place}: --score-field '{field}' must hold a number, not "
            f"{str(value)[:40]}. The keys here are {', '.join(record)}."
        )
    return score
