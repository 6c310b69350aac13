"""Whether a run is worth compiling. The memory estimate needs this without torch."""

import math

from treadle.recipe.schema import Recipe

# A run of this many FLOPs, for each thread or GPU, gains more than compiling a graph costs it.
_WORTH_COMPILING = {"cpu": 5e13, "cuda": 3e16}


def wants_compiling(recipe: Recipe, device_type: str, flops: float) -> bool:
    """`flops` are those of the whole run, for each graph and each thread or GPU."""
    train = recipe.train
    if train.compile is True or train.activation_memory_budget is not None:
        return True
    return train.compile == "auto" and flops > _WORTH_COMPILING.get(device_type, math.inf)
