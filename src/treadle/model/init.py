"""Initial weights, which depend only on the seed and the parameter's name."""

import hashlib
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from treadle.architecture.parameters import ParameterSpec
from treadle.architecture.shape import Shape
from treadle.model.weights import Region
from treadle.recipe.model import Init

_BAND_ROWS = 64  # Each band has a generator of its own, so a rank draws little more than its part.


class RandomWeights:
    def __init__(
        self,
        shape: Shape,
        init: Init,
        seed: int,
        table: Mapping[str, ParameterSpec] | None = None,
    ) -> None:
        """`table` stands in for the shape's, where a transform has added to it."""
        self._shape, self._init, self._seed = shape, init, seed
        self._table = table or shape.table()

    def read(self, name: str, region: Region = ()) -> Tensor:
        spec = self._table[name]
        size = spec.size
        if spec.start == "zeros":
            return torch.zeros(size)[region]
        if spec.start == "ones":
            return torch.ones(size)[region]
        if not spec.is_per_expert:
            return self._matrix(name, spec, region)
        experts = range(size[0])[region[0] if region else slice(None)]
        stack = torch.empty(len(experts), *size[1:])[:, *region[1:]].contiguous()
        for expert, matrix in zip(experts, stack, strict=True):
            matrix.copy_(self._matrix(f"{name} of expert {expert}", spec, region[1:]))
        return stack

    def _matrix(self, name: str, spec: ParameterSpec, region: Region) -> Tensor:
        size = spec.size[-2:]
        start, stop = (region[0].start, region[0].stop) if region else (0, size[0])
        first = start // _BAND_ROWS
        count = max(1, math.ceil(stop / _BAND_ROWS) - first)
        bands = torch.empty(count, _BAND_ROWS, size[1])
        std, bound = self._spread(spec)
        for number, band in enumerate(bands, first):
            digest = hashlib.sha256(f"{self._seed} {name} {number}".encode()).digest()
            generator = torch.Generator().manual_seed(int.from_bytes(digest[:8], "little"))
            _draw(band, std, bound, generator)
        skipped = first * _BAND_ROWS
        return bands.flatten(0, 1)[slice(start - skipped, stop - skipped), *region[1:]]

    def _spread(self, spec: ParameterSpec) -> tuple[float, float | None]:
        """The deviation, and the bound at which the normal is cut."""
        init, shape, fan_in = self._init, self._shape, spec.size[-1]
        if spec.start == "adapter":
            return (3 * fan_in) ** -0.5, None  # The variance of LoRA's usual uniform start.
        is_output = spec.writes_residual is not None
        if init.name == "gpt2":
            return (init.std or 0.02) / (math.sqrt(2 * shape.layers) if is_output else 1), None
        if init.name == "lingua" and spec.layer is None:
            return shape.width**-0.5, 3 * shape.width**-0.5
        std = init.std or fan_in**-0.5
        if not is_output:
            return std, 3 * std
        shrink = {
            "current": math.sqrt(2 * ((spec.layer or 0) + 1)),
            "global": math.sqrt(2 * (shape.layers + 1)),
            "width": shape.width / 4096,
            "none": 1.0,
        }[init.depth]
        keeps_bound = init.name == "lingua" and spec.writes_residual == "attention"
        return std / shrink, 3 * (std if keeps_bound else std / shrink)


def _draw(band: Tensor, std: float, bound: float | None, generator: torch.Generator) -> None:
    band.normal_(0, std, generator=generator)
    while bound is not None and (outside := band.abs() > bound).any():
        band[outside] = torch.empty(int(outside.sum())).normal_(0, std, generator=generator)
