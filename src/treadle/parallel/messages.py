"""Few-bit and sparse messages, as the bytes that travel.

Each row of a matrix is coded by itself, so no sharding changes a message. A row keeps its largest
values, and rounds them to 2^bits even levels from minus to plus the largest. Its scale is then
fitted by least squares. So the error is never longer than the row, which error feedback needs.
"""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.parallel.slices import ParameterSlice
from treadle.parallel.traffic import is_compressed, kept_values, row_fields
from treadle.recipe.workers import Compression

_PLACE_TYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def encode(values: Tensor, compression: Compression) -> Tensor:
    """Bytes in place of the last dimension: the scale, the values, and their places."""
    width, bits = values.shape[-1], compression.bits
    kept, places = kept_values(width, compression), []
    if kept < width:
        largest = values.abs().topk(kept, sorted=False).indices
        values = values.gather(-1, largest)
        places = [largest.to(_PLACE_TYPES[row_fields(width, compression)[2] // kept])]
    fields = [values] if bits == 32 else _quantize(values, bits)
    return torch.cat([field.contiguous().view(torch.uint8) for field in fields + places], dim=-1)


def decode(rows: Tensor, width: int, compression: Compression) -> Tensor:
    bits, kept = compression.bits, kept_values(width, compression)
    scales, codes, places = rows.split(list(row_fields(width, compression)), dim=-1)
    if bits == 32:
        values = _as(codes, torch.float32)
    else:
        levels = (codes[..., None] >> _shifts(bits, rows)) & (2**bits - 1)
        values = (levels.flatten(-2)[..., :kept] - (2**bits - 1) / 2) * _as(scales, torch.float32)
    if kept == width:
        return values
    largest = _as(places, _PLACE_TYPES[places.shape[-1] // kept]).long()
    return values.new_zeros(*rows.shape[:-1], width).scatter_(-1, largest, values)


def _quantize(values: Tensor, bits: int) -> list[Tensor]:
    middle = (2**bits - 1) / 2
    top = values.abs().amax(dim=-1, keepdim=True).clamp(min=torch.finfo(values.dtype).tiny)
    levels = (values / top).mul_(middle).add_(middle).round_()
    centred = levels - middle
    scales = (centred * values).sum(-1, keepdim=True) / centred.square().sum(-1, keepdim=True)
    codes = F.pad(levels.to(torch.uint8), (0, -values.shape[-1] % (8 // bits)))
    shifted = codes.unflatten(-1, (-1, 8 // bits)) << _shifts(bits, values)
    return [scales, shifted.sum(dim=-1, dtype=torch.uint8)]


def _shifts(bits: int, like: Tensor) -> Tensor:
    return torch.arange(0, 8, bits, dtype=torch.uint8, device=like.device)


def _as(field: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy, since a field may start at any byte."""
    return field.flatten().clone().view(dtype).view(*field.shape[:-1], -1)


class Coder:
    """Messages about some parts. Every tensor here has a leading dimension of workers."""

    def __init__(self, parts: Sequence[ParameterSlice], compression: Compression) -> None:
        self._shapes = [part.weight.shape for part in parts]
        self._compressions = [
            compression if is_compressed(part.spec, compression) else Compression()
            for part in parts
        ]

    def write(self, tensors: Iterator[Tensor]) -> Tensor:
        """One row of bytes for each worker."""
        pairs = zip(tensors, self._compressions, strict=True)
        return torch.cat([encode(values, own).flatten(1) for values, own in pairs], dim=1)

    def read(self, messages: Tensor) -> Iterator[Tensor]:
        """One tensor at a time, so that no more than that is held in fp32."""
        return (decode(*field) for field in self._fields(messages))

    def mean(self, messages: Tensor) -> Iterator[Tensor]:
        """The same without the leading dimension. Every placement adds in this one order."""
        for rows, width, own in self._fields(messages):
            total = decode(rows[0], width, own)
            for of_worker in rows[1:]:
                total += decode(of_worker, width, own)
            yield total.div_(len(messages))

    def _fields(self, messages: Tensor) -> Iterator[tuple[Tensor, int, Compression]]:
        start = 0
        for shape, own in zip(self._shapes, self._compressions, strict=True):
            size = shape[:-1].numel() * sum(row_fields(shape[-1], own))
            yield messages[:, start : start + size].unflatten(1, (*shape[:-1], -1)), shape[-1], own
            start += size
