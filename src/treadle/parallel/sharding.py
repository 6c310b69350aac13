"""Data parallelism. Replicas, shards and their hybrid are all FSDP2 on a two-dimensional mesh."""

import math
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from treadle.model.decoder import Decoder
from treadle.parallel.experts import experts_in
from treadle.parallel.layout import DeviceLayout, coordinates
from treadle.parallel.mesh import Mesh
from treadle.parallel.slices import ParameterSlice
from treadle.recipe.features import Parallel


def shard(model: Decoder, mesh: Mesh, settings: Parallel) -> None:
    """Gradients come out averaged over the replicas and shards, and reduced in fp32."""
    layout, frees = mesh.layout, settings.reshard_after_forward
    for block in model.blocks:
        for experts in experts_in(block) if layout.expert > 1 else ():
            _wrap(experts, model, mesh.of_experts, settings, frees=frees)
        _wrap(block, model, mesh.of_weights, settings, frees=frees)
    if layout.expert > 1:
        _prefetch(model)
    # The root's weights are the first that the backward pass needs.
    _wrap(model, model, mesh.of_weights, settings, frees=False)


def _wrap(
    module: nn.Module, model: Decoder, mesh: DeviceMesh, settings: Parallel, *, frees: bool
) -> None:
    from torch.distributed import fsdp
    from torch.distributed.tensor import Shard

    shards = mesh["shard"].size()
    stacks = {p for name, p in model.named_parameters() if model.table[name].is_per_expert}

    def placement(parameter: nn.Parameter) -> Shard:
        """Experts that do not go round are cut across. Padding would multiply their memory."""
        is_uneven = parameter in stacks and len(parameter) % shards
        return Shard(1 if is_uneven and parameter.shape[1] % shards == 0 else 0)

    offload = fsdp.OffloadPolicy()
    if settings.cpu_offload:
        offload = fsdp.CPUOffloadPolicy(pin_memory=mesh.device_type == "cuda")
    fsdp.fully_shard(
        module,
        mesh=mesh["replicate", "shard"] if mesh["replicate"].size() > 1 else mesh["shard"],
        reshard_after_forward=frees and shards > 1,
        shard_placement_fn=placement if stacks else None,
        mp_policy=fsdp.MixedPrecisionPolicy(model.dtype, torch.float32, cast_forward_inputs=False),
        offload_policy=offload,
    )


def _prefetch(model: Decoder) -> None:
    """FSDP2 gathers early only as far as the host runs ahead, and here the host waits."""
    blocks: list[Any] = model.blocks
    for block, following in pairwise(blocks):
        block.set_modules_to_forward_prefetch([following, *experts_in(following)])
        following.set_modules_to_backward_prefetch([block, *experts_in(block)])


def locate_parts(model: Decoder, layout: DeviceLayout, rank: int) -> list[ParameterSlice]:
    """Where this rank's parameters lie within the whole tensors."""
    parts = []
    for name, parameter in model.named_parameters():
        spec, starts = model.table[name], [0] * parameter.dim()
        axes, split_axis, split_dim = layout.weight_axes, "tensor", spec.split_dim
        if spec.is_per_expert:
            axes, split_axis, split_dim = layout.expert_axes, "expert", 0
        place = coordinates(axes, rank)
        sharded = parameter.placements[-1].dim if hasattr(parameter, "placements") else 0
        length = parameter.shape[sharded]
        starts[sharded] = min(length, place["shard"] * math.ceil(length / axes["shard"]))
        copies, copy = axes["replicate"], place["replicate"]
        if split_dim is None:
            copies, copy = copies * axes[split_axis], copy * axes[split_axis] + place[split_axis]
        else:
            starts[split_dim] += place[split_axis] * parameter.shape[split_dim]
        worker = place.get("workers", 0)
        parts.append(ParameterSlice(spec, parameter, tuple(starts), copies, copy, worker))
    return parts


def set_last_micro_batch(model: Decoder, is_last: bool) -> None:
    """Replicas add their gradients together only once in a step."""
    if hasattr(model, "set_requires_all_reduce"):
        model.set_requires_all_reduce(is_last)  # type: ignore[operator]


def release_gathered(model: Decoder) -> None:
    """A forward pass without a backward one leaves weights gathered, where they would go stale."""
    for module in model.modules():
        if hasattr(module, "reshard"):
            module.reshard()  # type: ignore[operator]
