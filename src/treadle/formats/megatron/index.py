"""A checkpoint's `.metadata`: which box of which tensor lies where in which file."""

import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.errors import InputError
from treadle.formats.megatron.pickles import read_pickle

METADATA = ".metadata"
_NOT_WEIGHTS = ("optimizer.", "chained_", "rng_state", "rerun_state")


@dataclass(frozen=True)
class Chunk:
    """What one rank saved of a tensor."""

    corner: tuple[int, ...]
    size: tuple[int, ...]
    file: Path
    start: int
    length: int


@dataclass(frozen=True)
class ChunkedTensor:
    size: tuple[int, ...]
    chunks: list[Chunk]


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise InputError(f"Cannot read {path} ({reason}). Copy or download it again.") from error


def read_index(folder: Path) -> dict[str, ChunkedTensor]:
    """The model's tensors, without the optimizer's."""
    path = folder / METADATA
    with reading(path), path.open("rb") as file:
        metadata = read_pickle(file, path).state
        places = {
            (index.state["fqn"], index.state.get("offset")): place.state
            for index, place in metadata["storage_data"].items()
        }
        return {
            key.removeprefix("module."): _tensor(key, entry.state, places, folder)
            for key, entry in metadata["state_dict_metadata"].items()
            if type(entry).__name__ == "TensorStorageMetadata"
            and not (key.startswith(_NOT_WEIGHTS) or key.endswith("_extra_state"))
        }


def _tensor(key: str, entry: Any, places: dict[Any, Any], folder: Path) -> ChunkedTensor:
    size, chunks = _whole(entry["size"]), {}
    for chunk in entry["chunks"]:
        corner, extent = _whole(chunk.state["offsets"]), _whole(chunk.state["sizes"])
        place = places[key, corner]
        if Path(name := place["relative_path"]).name != name:
            raise ValueError(f"{key} lies outside the folder")
        if not all(0 <= a <= a + n <= end for a, n, end in zip(corner, extent, size, strict=True)):
            raise ValueError(f"a part of {key} lies outside it")
        start, length = _whole((place["offset"], place["length"]))
        chunks[corner] = Chunk(corner, extent, folder / name, start, length)
    if not size or sum(math.prod(chunk.size) for chunk in chunks.values()) != math.prod(size):
        raise ValueError(f"the parts of {key} do not add up to it")
    return ChunkedTensor(size, list(chunks.values()))


def _whole(numbers: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, numbers))
