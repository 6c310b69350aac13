"""Quantization-aware training: weights that take only a few levels.

The model's parameters hold the quantized values, and the optimizer updates float values behind
them. The gradient of the former is applied to the latter, which is the straight-through
estimator. So weights are quantized once per update, and the model knows nothing of it.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from treadle.model.steps import StepAction, StepSettings
from treadle.parallel.slices import LATENT, ParameterSlice
from treadle.parallel.stacks import alike, stacked_state
from treadle.recipe.features import Quantize
from treadle.transforms.groups import scale_groups

_SMALLEST_MEAN = 1e-5
_STACK_ELEMENTS = {"cuda": 1 << 26}  # A CPU is fastest on one matrix at a time, in its cache.


class _Stack(NamedTuple):
    parts: list[ParameterSlice]
    latent: Tensor
    rows: Tensor
    """The place of each of its rows among those of all matrices."""


def default_step_factor(levels: int) -> float:
    """TriLM's 1 for three levels. Otherwise the least squared error on Gaussians, to two digits."""
    if levels == 3:
        return 1.0
    normal, top = NormalDist(), levels // 2

    def error(step: float) -> float:  # Less the weights' own variance, and halved.
        edges = ((code, (code - 0.5) * step) for code in range(1, top + 1))
        return sum(
            (2 * code - 1) * step**2 * normal.cdf(-edge) - 2 * step * normal.pdf(edge)
            for code, edge in edges
        )

    factors = (digits / scale for scale in (10, 100, 1000) for digits in range(10, 100))
    return min(factors, key=lambda factor: error(factor * math.sqrt(2 / math.pi)))


class FewLevels(StepAction):
    def __init__(
        self,
        parts: Sequence[ParameterSlice],
        settings: Quantize,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        """`group` is the ranks among which the matrices are split or copied."""
        self._settings, self._group = settings, group
        self._factor = settings.step_factor or default_step_factor(settings.levels)
        self._top = settings.levels // 2
        by_name = {part.name: part for part in parts if part.spec.kind == "matrices"}
        by_band: dict[tuple[int, int], list[ParameterSlice]] = defaultdict(list)
        for names, band_rows in scale_groups([part.spec for part in by_name.values()], settings):
            by_band[band_rows, by_name[names[0]].size[-1]] += [by_name[name] for name in names]
        # The rows of all the matrices, laid end to end, are cut into bands that share a scale.
        rows: dict[ParameterSlice, Tensor] = {}
        self._bands: list[tuple[slice, int, int]] = []
        end = 0
        for (band_rows, columns), members in by_band.items():
            start = end
            for part in members:
                first, end = end, end + part.spec.values // columns
                rows[part] = torch.arange(first, end).view(part.size[:-1])[part.region[:-1]]
            self._bands.append((slice(start, end), band_rows, columns))
        device = parts[0].weight.device
        most = _STACK_ELEMENTS.get(device.type, 1)
        self._stacks = [
            _Stack(own, stacked_state(own, LATENT), torch.stack([rows[p] for p in own]).to(device))
            for own in alike(
                rows,
                lambda part: (part.weight.shape, part.is_first_copy),
                lambda part: most // max(1, part.weight.numel()),
            )
        ]
        self._counted = [stack for stack in self._stacks if stack.parts[0].is_first_copy]
        # In fp64 the order of summation, which depends on the sharding, does not move a scale.
        precise = torch.float32 if device.type == "mps" else torch.float64
        self._sums = torch.zeros(end, dtype=precise, device=device)
        self._steps = torch.ones(end, 1, device=device)

    def on_loaded(self, step: int) -> None:
        has_begun = step >= self._settings.start_step
        if has_begun:
            self._measure()
        for parts, values, rows in self._stacks:
            if has_begun:
                steps = self._steps[rows]
                values = (values / steps).round_().clamp_(-self._top, self._top).mul_(steps)
            torch._foreach_copy_([part.weight for part in parts], values.unbind())

    def after_update(self, controls: StepSettings) -> None:
        self.on_loaded(controls.step)

    def _measure(self) -> None:
        sums = self._sums.zero_()
        for _, latent, rows in self._counted:
            sums[rows] = latent.abs().sum(dim=-1, dtype=sums.dtype)
        if self._group is not None:
            dist.all_reduce(sums, group=self._group)
        for bands, band_rows, columns in self._bands:
            means = sums[bands].view(-1, band_rows).mean(dim=1, keepdim=True) / columns
            # GGUF stores a scale in fp16. Rounding it here makes the export exact.
            steps = (self._factor * means.clamp(min=_SMALLEST_MEAN)).half()
            self._steps[bands].view(-1, band_rows).copy_(steps)

    def metrics(self, step: int) -> dict[str, float]:
        if step < self._settings.start_step:
            return {}
        counts = self._count_codes()
        shares = counts[1:-1].clone()
        shares[0] += counts[0]
        shares[-1] += counts[-1]
        shares /= counts.sum()
        return {
            "levels_used": int((shares > 0.001).sum()),
            "level_entropy": float(torch.special.entr(shares).sum() / math.log(2)),
            "clipped_share": float((counts[0] + counts[-1]) / counts.sum()),
        }

    def _count_codes(self) -> Tensor:
        """How many weights round to each level, with one more bin at each end for the clipped."""
        beyond = self._top + 1
        counts = self._sums.new_zeros(2 * beyond + 1)
        for _, latent, rows in self._counted:
            codes = (latent / self._steps[rows]).round_().nan_to_num_()
            bins = codes.clamp_(-beyond, beyond).add_(beyond).to(torch.int16).flatten()
            counts += bins.bincount(minlength=len(counts))
        if self._group is not None:
            dist.all_reduce(counts, group=self._group)
        return counts.cpu()
