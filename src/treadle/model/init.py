"""Initial weights, which depend only on the seed and the parameter's name."""

import hashlib
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from treadle.model.weights import Region
from treadle.recipe.model import Init, Shape

_BAND_ROWS = 64  # Each band has a generator of its own, so a rank draws little more than its part.


class RandomWeights:
    def __init__(
        self,
        shape: Shape,
        init: Init,
        seed: int,
        sizes: Mapping[str, tuple[int, ...]] | None = None,
    ) -> None:
        """`sizes` adds the tensors that a transform brings."""
        self._shape, self._init, self._seed = shape, init, seed
        self._sizes = shape.tensors() | dict(sizes or {})

    def read(self, name: str, region: Region = ()) -> Tensor:
        size = self._sizes[name]
        if name.endswith(("bias", "lora_b", "lora_rows")):
            return torch.zeros(size)[region]
        if len(size) == 1:
            return torch.ones(size)[region]
        start, stop = (region[0].start, region[0].stop) if region else (0, size[0])
        first = start // _BAND_ROWS
        count = max(1, math.ceil(stop / _BAND_ROWS) - first)
        bands = torch.empty(count, _BAND_ROWS, size[1])
        std, bound = self._spread(name, fan_in=size[1])
        for number, band in enumerate(bands, first):
            digest = hashlib.sha256(f"{self._seed} {name} {number}".encode()).digest()
            generator = torch.Generator().manual_seed(int.from_bytes(digest[:8], "little"))
            _draw(band, std, bound, generator)
        skipped = first * _BAND_ROWS
        return bands.flatten(0, 1)[slice(start - skipped, stop - skipped), *region[1:]]

    def _spread(self, name: str, fan_in: int) -> tuple[float, float | None]:
        """The deviation, and the bound at which the normal is cut."""
        init, shape = self._init, self._shape
        if name.endswith("lora_a"):
            return (3 * fan_in) ** -0.5, None  # The variance of LoRA's usual uniform start.
        is_output = name.endswith(("o_proj.weight", "down_proj.weight"))
        if init.name == "gpt2":
            return (init.std or 0.02) / (math.sqrt(2 * shape.layers) if is_output else 1), None
        if init.name == "lingua" and ".layers." not in name:
            return shape.width**-0.5, 3 * shape.width**-0.5
        std = init.std or fan_in**-0.5
        if not is_output:
            return std, 3 * std
        shrink = {
            "current": math.sqrt(2 * (int(name.split(".")[2]) + 1)),
            "global": math.sqrt(2 * (shape.layers + 1)),
            "width": shape.width / 4096,
            "none": 1.0,
        }[init.depth]
        keeps_bound = init.name == "lingua" and name.endswith("o_proj.weight")
        return std / shrink, 3 * (std if keeps_bound else std / shrink)


def _draw(band: Tensor, std: float, bound: float | None, generator: torch.Generator) -> None:
    band.normal_(0, std, generator=generator)
    while bound is not None and (outside := band.abs() > bound).any():
        band[outside] = torch.empty(int(outside.sum())).normal_(0, std, generator=generator)
