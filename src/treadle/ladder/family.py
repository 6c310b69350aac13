"""One recipe at every width: its shape, its batch and its learning rate."""

import math
from bisect import bisect_left
from collections.abc import Callable
from fractions import Fraction
from functools import cached_property
from typing import Any

from treadle.architecture.shape import MOST_LAYERS, Shape
from treadle.data.order.stages import Stages
from treadle.ladder.definition import WIDEST, Ladder
from treadle.planning.resolve import resolve_offline
from treadle.recipe.schema import Recipe
from treadle.sections.fields import stated_values

_FEW_HEADS = 4
"""With fewer, whole heads would leave too few widths to choose from."""
_KV_SLACK = 1.5
"""The share of key and value heads may be off by this factor."""
_MANY_STEPS = 10**6


class Family:
    """Models with the proportions of `recipe`. At the recipe's own width, it is the recipe."""

    def __init__(self, recipe: Recipe, shape: Shape, ladder: Ladder) -> None:
        self._recipe = recipe.with_overrides({"model.vocab_size": shape.vocab_size})
        self._shape = shape
        self._ladder = ladder

    @cached_property
    def widths(self) -> list[int]:
        """Those that divide into the recipe's heads, or into a few heads of another size."""
        own = self._shape

        def divides(width: int) -> bool:
            heads, size = self._heads(width)
            is_tidy = size % 4 == 0 and int(size * own.rope_fraction) % 2 == 0
            return size == own.head_dim or (heads < _FEW_HEADS and is_tidy)

        return sorted({own.width, *filter(divides, range(8, WIDEST + 1, 8))})

    def nearest(self, measure: Callable[[int], float], value: float) -> int:
        """The width whose `measure`, which grows with it, is closest to `value` by ratio."""
        place = bisect_left(self.widths, value, key=measure)
        around = self.widths[max(place - 1, 0) : place + 1]
        return min(around, key=lambda width: max(measure(width) / value, value / measure(width)))

    def shape(self, width: int) -> Shape:
        return self._resized(width).model.shape()

    def parameters(self, width: int) -> int:
        return self.shape(width).parameters

    def flops_per_token(self, width: int) -> int:
        """The mean over a run, whose stages may have other sequence lengths."""
        stages = Stages(self._recipe, _MANY_STEPS)
        flops = stages.flops(_MANY_STEPS, self.shape(width).flops_per_token)
        return flops // stages.tokens(_MANY_STEPS)

    def recipe(self, width: int, lr_factor: float = 1) -> Recipe:
        recipe = self._resized(width)
        growth = (self.parameters(width) / self._shape.parameters) ** self._ladder.batch_exponent
        batches = {"train.batch_size": recipe.train.batch_size} | {
            f"stages.{number}.batch_size": stage.batch_size
            for number, stage in enumerate(recipe.stages)
            if stage.batch_size
        }
        recipe = recipe.with_overrides(
            {key: _rounded(rows * growth, recipe.workers) for key, rows in batches.items()}
        )
        if recipe.optimizer.lr is None and lr_factor == 1:
            return recipe
        return recipe.with_overrides({"optimizer.lr": self._rate(recipe, lr_factor)})

    def _rate(self, recipe: Recipe, factor: float) -> float:
        """A stated rate keeps its ratio to the default one."""
        usual, stated = _default_rate(recipe), self._recipe.optimizer.lr
        if stated is not None:
            usual *= stated / _default_rate(self._recipe)
        return float(f"{factor * usual:.6g}")

    def _heads(self, width: int) -> tuple[int, Fraction]:
        """How many there are, and the size at which they keep their part of the width."""
        exact = Fraction(self._shape.heads * width, self._shape.width)
        nearest = _rounded(exact, 1)
        around = (nearest + side * gap for gap in range(nearest) for side in (-1, 1))
        heads = next(filter(self._kv_heads, around))
        return heads, self._shape.head_dim * exact / heads

    def _kv_heads(self, heads: int) -> int | None:
        """None if no divisor keeps about their share, as with a prime number of heads."""
        usual = min(self._shape.heads // self._shape.kv_heads, heads)
        groups = range(math.ceil(usual / _KV_SLACK), math.floor(usual * _KV_SLACK) + 1)
        fitting = [group for group in groups if heads % group == 0]
        return heads // min(fitting, key=lambda g: abs(math.log(g / usual))) if fitting else None

    def _resized(self, width: int) -> Recipe:
        own, scale = self._shape, width / self._shape.width
        if width == own.width:
            return self._recipe
        heads, head_dim = self._heads(width)
        patterns = [part.pattern for part in (own.window, own.experts) if part]
        # One layer cannot copy from its context, and so follows another law.
        fewest = min(own.layers, max([2, *map(len, patterns)]))
        layers = _rounded(own.layers * scale**self._ladder.depth_exponent, 1)
        changes: dict[str, Any] = {
            "width": width,
            "layers": min(max(layers, fewest), MOST_LAYERS),
            "heads": heads,
            "kv_heads": self._kv_heads(heads),
            "head_dim": _rounded(head_dim, 2),
            "ffn": _hidden(own.ffn * scale),
        }
        if own.experts and own.experts.dense_ffn:
            changes["experts.dense_ffn"] = _hidden(own.experts.dense_ffn * scale)
        overrides = {f"model.{key}": value for key, value in changes.items()}
        origin = f"the recipe at width {width}"
        return Recipe.from_dict(stated_values(self._recipe), overrides, origin=origin)


def _default_rate(recipe: Recipe) -> float:
    rate = resolve_offline(recipe.with_overrides({"optimizer.lr": None})).optimizer.lr
    assert rate
    return rate


def _rounded(value: float | Fraction, unit: int) -> int:
    """The nearest positive multiple of `unit`."""
    return unit * max(1, int(value / unit + Fraction(1, 2)))


def _hidden(size: float) -> int:
    return _rounded(size, 128 if size >= 2048 else 8)
