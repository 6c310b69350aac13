"""Choosing how a model lies over the devices. Nothing here imports torch."""

import math
from dataclasses import dataclass, replace

from treadle.architecture.block import BlockSpec
from treadle.architecture.shape import Shape
from treadle.errors import RecipeError
from treadle.recipe.schema import Recipe

_STATE_BYTES_PER_PARAMETER = 16  # Weights, gradients and two moments, in fp32.
_FROZEN_BYTES = {"fp32": 4, "auto": 2, "bf16": 2, "nf4": 0.75}  # Roughly, with the tables.
_MEMORY_FOR_STATE = 0.25  # The rest is left to activations.


Axes = dict[str, int]
"""A mesh of all ranks: the size of each named axis. Ranks count through the last one fastest."""


def coordinates(axes: Axes, rank: int) -> dict[str, int]:
    place = {}
    for name, size in reversed(axes.items()):
        rank, place[name] = divmod(rank, size)
    return place


@dataclass(frozen=True)
class DeviceLayout:
    """The ranks form a mesh of `workers` x `replicate` x `shard` x `context` x `tensor`."""

    replicate: int = 1
    shard: int = 1
    tensor: int = 1
    context: int = 1
    expert: int = 1
    """No further factor: so many neighbours among those ranks divide the experts between them."""
    workers: int = 1
    """Groups of ranks that share no gradients. Each has one independent worker, or packs some."""

    @property
    def readers(self) -> int:
        """How many groups read rows of their own."""
        return self.workers * self.replicate * self.shard

    @property
    def per_reader(self) -> int:
        """How many neighbouring ranks read the same rows."""
        return self.context * self.tensor

    @property
    def shards(self) -> int:
        """Over how many ranks FSDP2 splits a weight."""
        return self.shard * self.context

    @property
    def shares_gradients(self) -> bool:
        """Whether several ranks have gradients of one weight, which FSDP2 then reduces."""
        return self.replicate * self.shards > 1

    @property
    def row_axes(self) -> Axes:
        return {"reader": self.readers, "context": self.context, "tensor": self.tensor}

    @property
    def weight_axes(self) -> Axes:
        return self._in_workers(replicate=self.replicate, shard=self.shards, tensor=self.tensor)

    @property
    def expert_axes(self) -> Axes:
        """Dividing the experts takes the place of sharding them, and then of copying them."""
        shards = 1 if self.shards % self.expert else self.shards // self.expert
        copies = self.replicate * self.shards // (shards * self.expert)
        return self._in_workers(replicate=copies, shard=shards, expert=self.expert)

    def _in_workers(self, **axes: int) -> Axes:
        return {"workers": self.workers, **axes} if self.workers > 1 else axes

    def share_of(self, shape: Shape) -> float:
        """The part of a model's parameters that one rank keeps."""
        in_experts = (
            sum(map(_in_experts, shape.blocks())) / shape.parameters if shape.experts else 0
        )
        of_experts = in_experts / (self.expert_axes["shard"] * self.expert)
        return (1 - in_experts) / (self.shards * self.tensor) + of_experts

    def gathered(self, block: BlockSpec) -> int:
        """How many of a block's parameters FSDP2 gathers on a rank, before tensor parallelism."""
        return block.parameters - _in_experts(block) * (self.expert - 1) // self.expert

    def __str__(self) -> str:
        context = f" x context {self.context}" if self.context > 1 else ""
        mesh = f"replicate {self.replicate} x shard {self.shard}{context} x tensor {self.tensor}"
        if self.workers > 1:
            mesh = f"workers {self.workers} x shard {self.shard}{context}"
        return f"{mesh}, expert {self.expert}" if self.expert > 1 else mesh


def _in_experts(block: BlockSpec) -> int:
    return sum(spec.values for spec in block.table() if spec.is_per_expert)


def check_layout(recipe: Recipe, devices: int) -> None:
    """Refuse a resolved recipe whose layout this many devices cannot have."""
    choose_layout(recipe, devices, devices, math.inf)


def choose_layout(
    recipe: Recipe, devices: int, per_node: int, memory_bytes: float, second_model_bytes: int = 0
) -> DeviceLayout:
    """Where a resolved recipe leaves it open: shard no further than memory demands."""
    asked = recipe.parallel
    replicate, shard, tensor = asked.replicate, asked.shard, asked.tensor
    shape = recipe.model.shape()
    for key in ("heads", "kv_heads", "ffn", "vocab_size"):
        if getattr(shape, key) % tensor:
            raise RecipeError(
                f"parallel.tensor ({tensor}) must divide model.{key} ({getattr(shape, key)})."
            )
    per_reader = asked.context * tensor
    if shape.heads % per_reader:
        raise RecipeError(
            f"parallel.context ({asked.context}) must divide model.heads ({shape.heads})"
            + (f" over parallel.tensor ({tensor})." if tensor > 1 else ".")
        )
    _check_experts(shape, asked.expert, devices)
    if recipe.exchange:
        return _layout_of_workers(recipe, devices)
    readers = max(1, devices // per_reader)
    layout = DeviceLayout(tensor=tensor, context=asked.context, expert=asked.expert)
    if shard == "auto" and replicate != "auto":
        shard = max(1, readers // replicate)
    elif shard == "auto":
        each = _FROZEN_BYTES[recipe.lora.base] if recipe.lora else _STATE_BYTES_PER_PARAMETER
        most = _MEMORY_FOR_STATE * memory_bytes / (each * shape.parameters + second_model_bytes)
        in_node = max(1, per_node // per_reader)
        # Within a node gathering is cheap, so a node is the smallest unit of sharding.
        choices = [1, *(n for n in range(in_node, readers + 1, in_node) if readers % n == 0)]
        shard = next(
            (n for n in choices if replace(layout, shard=n).share_of(shape) <= most), readers
        )
    replicate = max(1, readers // shard) if replicate == "auto" else replicate
    layout = replace(layout, replicate=replicate, shard=shard)
    if layout.readers * per_reader != devices:
        raise RecipeError(
            f"parallel: {layout} needs {layout.readers * per_reader} processes, not {devices}. "
            "Change the number of processes, or set parallel.replicate=auto parallel.shard=auto "
            "parallel.tensor=1 parallel.context=1."
        )
    return layout


def _layout_of_workers(recipe: Recipe, devices: int) -> DeviceLayout:
    """Fewer processes than workers pack them, and more shard them."""
    assert recipe.exchange is not None
    asked, count, key = recipe.parallel, recipe.workers, f"{recipe.exchange.key}.workers"
    if count % devices and devices % count:
        raise RecipeError(
            f"{key} is {count}, which {devices} processes cannot share evenly. "
            "Use a number of processes that divides it, or a multiple of it."
        )
    if recipe.diloco and recipe.diloco.fragments > (most := recipe.model.shape().layers + 1):
        raise RecipeError(
            f"diloco.fragments is {recipe.diloco.fragments}, and this model has at most {most}: "
            "one for each layer, and one for the rest."
        )
    groups = min(count, devices)
    each = devices // groups
    shard = max(1, each // asked.context) if asked.shard == "auto" else asked.shard
    if shard * asked.context != each or each % asked.expert:
        needed = count * math.lcm(shard * asked.context, asked.expert)
        raise RecipeError(
            f"parallel: {key} is {count}, and sharding each of them like this needs {needed} "
            f"processes, not {devices}. Change the number of processes, or set "
            "parallel.shard=auto parallel.context=1 parallel.expert=1."
        )
    return DeviceLayout(shard=shard, context=asked.context, expert=asked.expert, workers=groups)


def _check_experts(shape: Shape, ranks: int, devices: int) -> None:
    if ranks == 1:
        return
    if shape.experts is None:
        raise RecipeError("parallel.expert has no effect: the model has no experts. Leave it out.")
    if (count := shape.experts.count) % ranks:
        raise RecipeError(f"parallel.expert ({ranks}) must divide model.experts.count ({count}).")
    if devices % ranks:
        raise RecipeError(
            f"parallel.expert ({ranks}) must divide the number of processes ({devices})."
        )
