"""Which runs the CPU kernels can serve. The memory estimate needs this without torch."""

import os
import platform
import shutil

from treadle.architecture.shape import Shape
from treadle.parallel.layout import DeviceLayout
from treadle.recipe.schema import Recipe

SMALLEST_WIDTH = 96  # Narrower models spend their time outside these kernels.
SHORTEST_SEQUENCE = 128
_FUSED_OPTIONS = {"qkv_bias", "window"}  # The C++ knows only Llama's block, with any mask.


def has_known_options(shape: Shape) -> bool:
    return shape.options().keys() <= _FUSED_OPTIONS


def has_plain_layers(recipe: Recipe, layout: DeviceLayout) -> bool:
    """Fused blocks read the layers' weights, and so would miss what else a layer does."""
    is_known = has_known_options(recipe.model.shape())
    return is_known and not (recipe.lora or recipe.float8 or layout.per_reader > 1)


def expects_arena(recipe: Recipe) -> bool:
    has_tools = platform.libc_ver()[0] == "glibc" and shutil.which(os.environ.get("CXX", "g++"))
    return recipe.train.kernels == "auto" and bool(has_tools)


def expects_fusing(recipe: Recipe, layout: DeviceLayout) -> bool:
    """All that can be said before the kernels have been timed."""
    train = recipe.train
    return (
        expects_arena(recipe)
        and has_plain_layers(recipe, layout)
        and recipe.model.shape().width >= SMALLEST_WIDTH
        and recipe.data.seq_len >= SHORTEST_SEQUENCE
        and train.compile is not True
        and train.activation_memory_budget is None
    )
