"""Meta's tensors, joined across ranks and presented with Hugging Face's names and RoPE layout."""

import pickle
import zipfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from treadle.architecture.families.llama import is_rotary_table, meta_name
from treadle.architecture.shape import Shape
from treadle.errors import InputError
from treadle.formats.description import Place, check_tensors
from treadle.formats.hugging_face.reader import StoredTensor, list_tensors
from treadle.model.weights import Region

_Part = Tensor | StoredTensor


class MetaWeights:
    def __init__(self, files: Sequence[Path], shape: Shape, place: Place) -> None:
        self._shape = shape
        self._sizes = {meta_name(spec): spec.size for spec in shape.table().values()}
        self._ranks = [_open(path) for path in files]
        sizes = [{key: _size(part) for key, part in rank.items()} for rank in self._ranks]
        for path, other in zip(files, sizes, strict=True):
            if other != sizes[0]:
                raise InputError(
                    f"{path} holds other tensors than {files[0].name}, so they are not parts of "
                    "one model. Keep only one model's files in the folder."
                )
        joined = {}
        for key, size in sizes[0].items():
            split = self._split_dimension(key, size)
            joined[key] = tuple(n * len(files) if d == split else n for d, n in enumerate(size))
        if shape.tie_embeddings:
            joined.pop(meta_name(shape.head()), None)
        check_tensors(joined, self._sizes, place)

    def read(self, name: str, region: Region = ()) -> Tensor:
        spec = self._shape.table()[name]
        key = meta_name(spec)
        stored = (rank[key] for rank in self._ranks)
        parts = [part if isinstance(part, Tensor) else part.read() for part in stored]
        split = self._split_dimension(key, _size(parts[0]))
        tensor = parts[0] if split is None else torch.cat(parts, split)
        if spec.is_rotated:
            # Meta rotates neighbouring rows together; we pair each row with one half a head on.
            pairs = tensor.unflatten(0, (-1, self._shape.head_dim // 2, 2))
            tensor = pairs.transpose(1, 2).flatten(0, 2)
        return tensor[region].clone()

    def _split_dimension(self, key: str, part: tuple[int, ...]) -> int | None:
        """Found from the sizes, since Llama 2 splits its embedding by column and 3 by row."""
        pairs = zip(part, self._sizes.get(key, ()), strict=False)
        return next((d for d, (length, whole) in enumerate(pairs) if length != whole), None)


def _size(part: _Part) -> tuple[int, ...]:
    return tuple(part.shape) if isinstance(part, Tensor) else part.size


def _open(path: Path) -> dict[str, _Part]:
    parts = list_tensors(path) if path.suffix == ".safetensors" else _load_weights_only(path)
    return {key: part for key, part in parts.items() if not is_rotary_table(key)}


def _load_weights_only(path: Path) -> dict[str, Tensor]:
    try:
        mappable = zipfile.is_zipfile(path)
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is not a file of plain tensors, and treadle runs no code from a model's "
            "files. Download it again, or save only its state dict."
        ) from error
    except Exception as error:  # A damaged file can make torch's reader raise nearly anything.
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise InputError(f"Cannot read {path} ({reason}). Copy or download it again.") from error
    if isinstance(state, dict) and isinstance(state.get("model"), dict):  # As lingua saves it.
        state = state["model"]
    if not isinstance(state, dict) or not all(
        isinstance(key, str) and isinstance(value, Tensor) and value.is_floating_point()
        for key, value in state.items()
    ):
        raise InputError(f"{path} must map names to unquantized tensors, as a state dict does.")
    return {key: value.detach() for key, value in state.items()}
