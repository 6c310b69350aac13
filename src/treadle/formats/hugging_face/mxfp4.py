"""MXFP4, in which gpt-oss's experts are released. bf16 holds all its values exactly."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from treadle.formats.hugging_face.reader import StoredTensor
    from treadle.model.weights import Region

BLOCKS, SCALES = "_blocks", "_scales"
_BLOCK = 32
_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def packed_sizes(name: str, size: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """Of the two tensors that stand for one of [experts, inputs, outputs]."""
    scales = (size[0], size[2], size[1] // _BLOCK)
    return {name + BLOCKS: (*scales, _BLOCK // 2), name + SCALES: scales}


@dataclass(frozen=True)
class PackedTensor:
    """Reads as the tensor that an unquantized release has in its place."""

    blocks: "StoredTensor"
    """[experts, outputs, blocks, bytes]. A byte has two inputs, the first in its low half."""
    scales: "StoredTensor"
    """Each block's exponent, plus 127."""

    def read(self, region: "Region" = ()) -> "Tensor":
        import torch

        levels = torch.tensor([*_MAGNITUDES, *(-x for x in _MAGNITUDES)], dtype=torch.bfloat16)
        pairs = torch.cartesian_prod(levels, levels).flip(1)
        values = torch.embedding(pairs, self.blocks.read(region[:1]).int()).flatten(-2)
        values *= (self.scales.read(region[:1]).float() - 127).exp2().bfloat16()[..., None]
        return values.flatten(-2).mT[:, *region[1:]]
