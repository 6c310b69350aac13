"""Choosing how a model lies over the devices. Nothing here imports torch."""

import math
from dataclasses import dataclass

from treadle.errors import RecipeError
from treadle.recipe.schema import Recipe

_STATE_BYTES_PER_PARAMETER = 16  # Weights, gradients and two moments, in fp32.
_FROZEN_BYTES = {"fp32": 4, "auto": 2, "bf16": 2, "nf4": 0.75}  # Roughly, with the tables.
_MEMORY_FOR_STATE = 0.25  # The rest is left to activations.


@dataclass(frozen=True)
class DeviceLayout:
    """Ranks count through `tensor` fastest, then `shard`, then `replicate`."""

    replicate: int = 1
    shard: int = 1
    tensor: int = 1

    @property
    def readers(self) -> int:
        """How many groups read rows of their own."""
        return self.replicate * self.shard

    def __str__(self) -> str:
        return f"replicate {self.replicate} x shard {self.shard} x tensor {self.tensor}"


def check_layout(recipe: Recipe, devices: int) -> None:
    """Refuse a resolved recipe whose layout this many devices cannot have."""
    choose_layout(recipe, devices, devices, math.inf)


def choose_layout(
    recipe: Recipe, devices: int, per_node: int, memory_bytes: float, second_model_bytes: int = 0
) -> DeviceLayout:
    """Where a resolved recipe leaves it open: shard no further than memory demands."""
    if recipe.gossip:
        if recipe.gossip.workers % devices:
            raise RecipeError(
                f"gossip.workers is {recipe.gossip.workers}, which {devices} processes cannot "
                "share evenly. Use a number of processes that divides it."
            )
        return DeviceLayout(replicate=devices)
    asked = recipe.parallel
    replicate, shard, tensor = asked.replicate, asked.shard, asked.tensor
    shape = recipe.model.shape()
    for key in ("heads", "kv_heads", "ffn", "vocab_size"):
        if getattr(shape, key) % tensor:
            raise RecipeError(
                f"parallel.tensor ({tensor}) must divide model.{key} ({getattr(shape, key)})."
            )
    readers = max(1, devices // tensor)
    if shard == "auto" and replicate != "auto":
        shard = max(1, readers // replicate)
    elif shard == "auto":
        state = _STATE_BYTES_PER_PARAMETER * shape.parameters / tensor
        if recipe.lora:
            state = _FROZEN_BYTES[recipe.lora.base] * shape.parameters
        state += second_model_bytes / tensor
        in_node = max(1, per_node // tensor)
        # Within a node gathering is cheap, so a node is the smallest unit of sharding.
        choices = [1, *(n for n in range(in_node, readers + 1, in_node) if readers % n == 0)]
        shard = next((n for n in choices if state / n <= _MEMORY_FOR_STATE * memory_bytes), readers)
    layout = DeviceLayout(
        max(1, readers // shard) if replicate == "auto" else replicate, shard, tensor
    )
    if layout.readers * tensor != devices:
        raise RecipeError(
            f"parallel: {layout} needs {layout.readers * tensor} processes, not {devices}. "
            "Change the number of processes, or set parallel.replicate=auto parallel.shard=auto "
            "parallel.tensor=1."
        )
    return layout
