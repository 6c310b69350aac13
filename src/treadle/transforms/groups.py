"""Which layers a transform applies to. Nothing here imports torch, so it can be checked early."""

import re
from collections.abc import Sequence

from treadle.architecture.parameters import ParameterSpec
from treadle.architecture.shape import Shape
from treadle.errors import RecipeError
from treadle.recipe.features import Quantize
from treadle.recipe.schema import Recipe


def matching_layers(shape: Shape, pattern: str, key: str) -> list[ParameterSpec]:
    """The matrices of the blocks' linear layers in whose names `pattern` is found."""
    layers = shape.matrices()
    if matches := [spec for spec in layers if re.search(pattern, spec.path)]:
        return matches
    raise RecipeError(
        f"{key}: '{pattern}' matches no layer. Their names are like {layers[0].path}."
    )


def scale_groups(
    matrices: Sequence[ParameterSpec], settings: Quantize
) -> list[tuple[list[str], int]]:
    """Matrices that are stacked to find their scales, and the number of rows that share one."""
    by_place = {(spec.layer, spec.module): spec for spec in matrices}
    groups = []
    for spec in matrices:
        modules = spec.fused_with if settings.fused and spec.fused_with else (spec.module,)
        if spec.module != modules[0]:
            continue
        members = [by_place[spec.layer, module] for module in modules]
        rows = sum(member.size[0] for member in members)
        bands = {"matrix": 1, "row": rows}.get(str(settings.scales)) or int(settings.scales)
        if rows % bands:
            raise RecipeError(
                f"quantize.scales: {bands} bands do not divide the {rows} rows of {spec.name}."
            )
        groups.append(([member.name for member in members], rows // bands))
    return groups


def check_transforms(recipe: Recipe) -> None:
    """Refuse settings of a resolved recipe that do not fit its shape."""
    shape = recipe.model.shape()
    if recipe.quantize:
        scale_groups(shape.matrices(), recipe.quantize)
    if recipe.float8:
        matching_layers(shape, recipe.float8.filter, "float8.filter")
    if recipe.lora:
        matching_layers(shape, recipe.lora.filter, "lora.filter")
