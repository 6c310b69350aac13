"""Which settings of a grid are one size of model, and what a run of each costs."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from treadle.architecture.shape import Shape
from treadle.data.order.stages import Stages
from treadle.recipe.schema import Recipe


class _Size(NamedTuple):
    """A norm, a bias or another vocabulary adds parameters too, but those are settings to tune."""

    width: int
    layers: int
    experts: tuple[int, int] | None
    """The active ones, and all."""
    ffn: int

    @classmethod
    def of(cls, shape: Shape) -> "_Size":
        experts = (shape.experts.active, shape.experts.count) if shape.experts else None
        return cls(shape.width, shape.layers, experts, shape.ffn)

    @property
    def label(self) -> str:
        experts = ", {} of {} experts".format(*self.experts) if self.experts else ""
        return f"width {self.width}, {self.layers} layer{'s' * (self.layers > 1)}{experts}"


def group_by_size(recipes: Sequence[Recipe]) -> dict[str, list[int]]:
    """The positions of resolved recipes under the label of their size, smallest size first."""
    shapes = [recipe.model.shape() for recipe in recipes]
    groups: dict[_Size, list[int]] = {}
    for setting, shape in enumerate(shapes):
        groups.setdefault(_Size.of(shape), []).append(setting)
    alike = Counter(size.label for size in groups)
    return {
        size.label + (f", ffn {size.ffn}" if alike[size.label] > 1 else ""): groups[size]
        for size in sorted(groups, key=lambda size: shapes[groups[size][0]].parameters)
    }


def training_flops(recipe: Recipe, steps: int, carried_steps: int) -> int:
    """The model FLOPs of a run from its start, less those of the steps that it carries over."""
    stages, per_token = Stages(recipe, steps), recipe.model.shape().flops_per_token
    return stages.flops(steps, per_token) - stages.flops(carried_steps, per_token)
