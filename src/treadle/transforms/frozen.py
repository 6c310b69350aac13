"""How LoRA holds and stores the weights that it does not train. Nothing here imports torch."""

import math
import re
from pathlib import Path

from treadle.architecture.parameters import ParameterSpec
from treadle.architecture.shape import Shape
from treadle.recipe.features import Lora
from treadle.recipe.schema import Recipe
from treadle.transforms.groups import matching_layers

NF4_BLOCK = 64
"""Neighbours in a row that share a scale."""
NF4_BLOCK_BYTES = NF4_BLOCK // 2 + 2
"""Four bits for each, and the scale in bf16."""


def held_type(spec: ParameterSpec, base: str) -> str:
    """`fp32`, `bf16` or `nf4`, for a frozen parameter. `base` is one of these too."""
    if spec.kind == "matrices":
        return base
    return "bf16" if spec.kind in ("embedding", "head") and base != "fp32" else "fp32"


def nf4_size(size: tuple[int, ...]) -> tuple[int, ...]:
    """Of the bytes that hold a tensor of this size."""
    return (*size[:-1], math.ceil(size[-1] / NF4_BLOCK) * NF4_BLOCK_BYTES)


def frozen_bytes(shape: Shape, base: str) -> int:
    def size(spec: ParameterSpec) -> int:
        held = held_type(spec, base)
        if held == "nf4":
            return math.prod(nf4_size(spec.size))
        return spec.values * (2 if held == "bf16" else 4)

    return sum(map(size, shape.table().values()))


def adapter_specs(shape: Shape, lora: Lora) -> list[ParameterSpec]:
    """All that LoRA trains."""
    layers = matching_layers(shape, lora.filter, "lora.filter")
    specs = [factor for spec in layers for factor in spec.lora_factors(lora.rank)]
    tables = shape.vocabulary_tables() if lora.row_ids else ()
    return specs + [table.lora_rows(len(lora.row_ids)) for table in tables]


def trained_parameters(recipe: Recipe) -> int:
    shape = recipe.model.shape()
    if recipe.lora is None:
        return shape.parameters
    return sum(spec.values for spec in adapter_specs(shape, recipe.lora))


def saves_frozen(recipe: Recipe) -> bool:
    """Whether checkpoints hold all weights. Those of LoRA otherwise only name their base.

    They do in the first edition, and if the weights come from a checkpoint that its run may delete.
    """
    if recipe.lora is None or (recipe.defaults == 1 and recipe.lora.base == "fp32"):
        return True
    in_run = re.search(r"/checkpoints/step-\d+$", Path(recipe.model.from_ or "").as_posix())
    return in_run is not None or recipe.model.carry.optimizer
