"""Data parallelism. Replicas, shards and their hybrid are all FSDP2 on a two-dimensional mesh."""

import math

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from treadle.model.decoder import Decoder
from treadle.parallel.layout import DeviceLayout
from treadle.parallel.slices import ParameterSlice
from treadle.parallel.world import World, ensure_process_group
from treadle.recipe.features import Parallel


def build_mesh(layout: DeviceLayout, world: World) -> DeviceMesh:
    ensure_process_group(world.device)
    sizes = (layout.replicate, layout.shard, layout.tensor)
    return init_device_mesh(
        world.device.type, sizes, mesh_dim_names=("replicate", "shard", "tensor")
    )


def shard(model: Decoder, mesh: DeviceMesh, settings: Parallel) -> None:
    """Gradients come out averaged over the mesh's readers, and reduced in fp32."""
    from torch.distributed import fsdp

    data_mesh = mesh["replicate", "shard"] if mesh["replicate"].size() > 1 else mesh["shard"]
    precision = fsdp.MixedPrecisionPolicy(model.dtype, torch.float32, cast_forward_inputs=False)
    offload = fsdp.OffloadPolicy()
    if settings.cpu_offload:
        offload = fsdp.CPUOffloadPolicy(pin_memory=mesh.device_type == "cuda")
    frees = settings.reshard_after_forward and mesh["shard"].size() > 1
    for module in (*model.blocks, model):
        fsdp.fully_shard(
            module,
            mesh=data_mesh,
            # The root's weights are the first that the backward pass needs.
            reshard_after_forward=frees and module is not model,
            mp_policy=precision,
            offload_policy=offload,
        )


def locate_parts(model: Decoder, layout: DeviceLayout, rank: int) -> list[ParameterSlice]:
    """Where this rank's parameters lie within the whole tensors."""
    reader, tensor_rank = divmod(rank, layout.tensor)
    replica, shard_rank = divmod(reader, layout.shard)
    parts = []
    for name, parameter in model.named_parameters():
        starts = [0] * parameter.dim()
        rows = parameter.shape[0]
        starts[0] = min(rows, shard_rank * math.ceil(rows / layout.shard))
        dimension = model.table[name].split_dim
        if dimension is not None:
            starts[dimension] += tensor_rank * parameter.shape[dimension]
            copies, copy = layout.replicate, replica
        else:
            copies, copy = layout.replicate * layout.tensor, replica * layout.tensor + tensor_rank
        parts.append(ParameterSlice(model.table[name], parameter, tuple(starts), copies, copy))
    return parts


def set_last_micro_batch(model: Decoder, is_last: bool) -> None:
    """Replicas add their gradients together only once in a step."""
    if hasattr(model, "set_requires_all_reduce"):
        model.set_requires_all_reduce(is_last)  # type: ignore[operator]


def release_gathered(model: Decoder) -> None:
    """A forward pass without a backward one leaves weights gathered, where they would go stale."""
    for module in (*model.blocks, model):
        if hasattr(module, "reshard"):
            module.reshard()  # type: ignore[operator]
