"""Which layers a transform applies to. Nothing here imports torch, so it can be checked early."""

import re
from collections.abc import Mapping

from treadle.errors import RecipeError
from treadle.recipe.features import Quantize
from treadle.recipe.model import Shape
from treadle.recipe.schema import Recipe

_FUSED = (("q_proj", "k_proj", "v_proj"), ("up_proj", "gate_proj"))


def block_matrices(shape: Shape) -> dict[str, tuple[int, ...]]:
    return {n: size for n, size in shape.tensors().items() if len(size) == 2 and ".layers." in n}


def matching_layers(shape: Shape, pattern: str, key: str) -> list[str]:
    """The names of the blocks' linear layers in which `pattern` is found."""
    layers = [name.removesuffix(".weight") for name in block_matrices(shape)]
    if matches := [layer for layer in layers if re.search(pattern, layer)]:
        return matches
    raise RecipeError(f"{key}: '{pattern}' matches no layer. Their names are like {layers[0]}.")


def scale_groups(
    sizes: Mapping[str, tuple[int, ...]], settings: Quantize
) -> list[tuple[list[str], int]]:
    """Matrices that are stacked to find their scales, and the number of rows that share one."""
    groups = []
    for name in sizes:
        kind = name.split(".")[-2]
        kinds = next((fused for fused in _FUSED if settings.fused and kind in fused), (kind,))
        if kind != kinds[0]:
            continue
        names = [name.replace(kind, other) for other in kinds]
        rows = sum(sizes[member][0] for member in names)
        bands = {"matrix": 1, "row": rows}.get(str(settings.scales)) or int(settings.scales)
        if rows % bands:
            raise RecipeError(
                f"quantize.scales: {bands} bands do not divide the {rows} rows of {name}."
            )
        groups.append((names, rows // bands))
    return groups


def check_transforms(recipe: Recipe) -> None:
    """Refuse settings of a resolved recipe that do not fit its shape."""
    shape = recipe.model.shape()
    if recipe.quantize:
        scale_groups(block_matrices(shape), recipe.quantize)
    if recipe.float8:
        matching_layers(shape, recipe.float8.filter, "float8.filter")
    if recipe.lora:
        matching_layers(shape, recipe.lora.filter, "lora.filter")
