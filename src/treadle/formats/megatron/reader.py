"""Megatron's tensors, joined across ranks, unfused and under Hugging Face's names."""

import io
import pickle
from collections.abc import Mapping

import torch
from torch import Tensor

from treadle.architecture.families.megatron import MegatronPlace, megatron_place
from treadle.architecture.parameters import ParameterSpec
from treadle.architecture.shape import Shape
from treadle.errors import InputError
from treadle.formats.megatron.index import Chunk, ChunkedTensor, reading
from treadle.model.weights import Region

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class MegatronWeights:
    def __init__(
        self,
        shape: Shape,
        tensors: Mapping[str, ChunkedTensor],
        fused: Mapping[MegatronPlace, list[ParameterSpec]],
    ) -> None:
        self._shape, self._tensors, self._fused = shape, tensors, fused

    def read(self, name: str, region: Region = ()) -> Tensor:
        spec = self._shape.table()[name]
        place = megatron_place(spec, self._tensors)
        fused, groups = self._fused[place], self._shape.kv_heads if place.is_grouped else 1
        by_group = _joined(self._tensors[place.key], place.layer).unflatten(0, (groups, -1))
        parts: tuple[Tensor, ...] = by_group.split(
            [each.size[0] // groups for each in fused], dim=1
        )
        return parts[fused.index(spec)].flatten(0, 1)[region].clone()


def _joined(tensor: ChunkedTensor, layer: int | None) -> Tensor:
    """All of it, or one index of its first dimension."""
    whole, skip = None, int(layer is not None)
    for chunk in tensor.chunks:
        if layer is None or 0 <= layer - chunk.corner[0] < chunk.size[0]:
            values = _load(chunk) if layer is None else _load(chunk)[layer - chunk.corner[0]]
            whole = values.new_zeros(tensor.size[skip:]) if whole is None else whole
            box = [slice(at, at + n) for at, n in zip(chunk.corner, chunk.size, strict=True)]
            whole[tuple(box[skip:])] = values
    assert whole is not None
    return whole


def _load(chunk: Chunk) -> Tensor:
    with reading(chunk.file), chunk.file.open("rb") as file:
        file.seek(chunk.start)
        saved = io.BytesIO(file.read(chunk.length))
        try:
            values: Tensor = torch.load(saved, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise InputError(
                f"{chunk.file} holds more than plain tensors, and treadle runs no code from a "
                "model's files. Copy or download it again."
            ) from error
        if values.dtype not in _FLOATS:
            raise InputError(f"{chunk.file} holds {values.dtype}; treadle reads unquantized ones.")
        return values.detach().reshape(chunk.size)
