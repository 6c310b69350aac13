"""Building a worker: the model on the meta device, its transforms in order, then its weights."""

from functools import partial

import torch
from torch.utils.checkpoint import checkpoint

from treadle.kernels.compiling import compiled, keep_activations
from treadle.model.decoder import Decoder
from treadle.model.steps import StepAction
from treadle.optim.optimizer import Optimizer
from treadle.parallel import experts, sharding, tensor
from treadle.parallel.diloco import OuterSteps
from treadle.parallel.gossip import Mixing
from treadle.parallel.layout import DeviceLayout
from treadle.parallel.mesh import Mesh
from treadle.parallel.slices import ParameterSlice
from treadle.parallel.workers import Workers, locate_packed_parts, pack_workers
from treadle.parallel.world import World
from treadle.recipe.schema import Recipe
from treadle.recipe.training import Train
from treadle.training.balance import Balance
from treadle.training.choices import HardwarePlan
from treadle.training.feed import DataParallelRanks
from treadle.training.objectives.base import Context
from treadle.training.objectives.choice import build_objective
from treadle.training.second_model import build_second_model
from treadle.training.worker import Worker
from treadle.transforms.average import WeightAverage
from treadle.transforms.float8 import Float8Products
from treadle.transforms.levels import FewLevels
from treadle.transforms.lora import add_lora


def build_worker(recipe: Recipe, choices: HardwarePlan, world: World) -> Worker:
    """The weights are allocated, and not yet set."""
    actions: list[StepAction] = []
    with torch.device("meta"):
        model = Decoder(recipe.model.shape(), choices.dtype)
        if recipe.lora:
            add_lora(model, recipe.lora, world.device)
    model.loss.z_loss = recipe.train.z_loss
    choices.kernels.install(model, world.device.type)
    if recipe.float8:
        actions.append(Float8Products(model, recipe.float8, world.device))
    layout = choices.layout
    world.divide(layout.workers)
    workers = Workers(recipe.workers, world)
    mesh = Mesh(layout, world) if workers.are_sharded or recipe.parallel.cpu_offload else None
    if recipe.exchange and not workers.are_sharded:
        parts = _place_packed(model, recipe, choices, workers)
    else:
        parts = _place_together(model, recipe, choices, world, actions, mesh)
    if recipe.gossip:
        actions.append(Mixing(recipe.gossip, model, parts, workers))
    if recipe.diloco:
        actions.append(OuterSteps(recipe.diloco, model.shape, parts, workers))
    readers = _readers(workers, layout)

    group = world.of_worker.everyone
    if recipe.quantize:
        actions.append(FewLevels(parts, recipe.quantize, group))
    if recipe.train.average:
        actions.append(WeightAverage(parts))
    optimizer = Optimizer(parts, recipe.optimizer, choices.dtype, group, world.of_worker.per_node)
    second = build_second_model(recipe, choices, world, mesh)
    frozen = second.model if second else None
    objective = build_objective(Context(recipe, model, world, readers, frozen))
    if model.shape.experts:
        balance = Balance(recipe, workers)
        balance.add_to(objective)
        actions.append(balance)
        parts = [*parts, *balance.parts]
    actions.append(objective)
    return Worker(
        model,
        parts,
        optimizer,
        objective,
        actions,
        readers,
        world,
        second,
        is_graphed=choices.graphed,
    )


def _place_together(
    model: Decoder,
    recipe: Recipe,
    choices: HardwarePlan,
    world: World,
    actions: list[StepAction],
    mesh: Mesh | None,
) -> list[ParameterSlice]:
    """One model, on one device or split and copied over many."""
    layout, offloads = choices.layout, recipe.parallel.cpu_offload
    if mesh:
        mesh.split(model)
    _recompute_and_compile(model, recipe.train, choices, world.device.type)
    if mesh and (layout.shares_gradients or offloads):
        sharding.shard(model, mesh, recipe.parallel)
    model.to_empty(device="cpu" if offloads else world.device)
    parts = sharding.locate_parts(model, layout, world.rank)
    if mesh and layout.tensor > 1:
        actions.append(tensor.SumNormGradients(parts, mesh.of_weights.get_group("tensor")))
    if layout.expert > 1:
        actions.append(experts.AverageExpertGradients(parts, layout.expert))
    return parts


def _place_packed(
    model: Decoder, recipe: Recipe, choices: HardwarePlan, workers: Workers
) -> list[ParameterSlice]:
    """This process's share of the workers, in one model."""
    device = workers.world.device
    with torch.device("meta"):
        pack_workers(model, len(workers.mine))
    _recompute_and_compile(model, recipe.train, choices, device.type)
    model.to_empty(device=device)
    return locate_packed_parts(model, workers.mine)


def _readers(workers: Workers, layout: DeviceLayout) -> DataParallelRanks:
    """Worker i of n has rows i, i + n, ... of each batch, which its ranks then deal out."""
    mine, inside = workers.mine, workers.world.of_worker
    shift = workers.count * (inside.rank // layout.per_reader)
    count = workers.count * (inside.size // layout.per_reader)
    return DataParallelRanks(range(mine.start + shift, mine.stop + shift), count)


def _recompute_and_compile(
    model: Decoder, train: Train, choices: HardwarePlan, device_type: str
) -> None:
    """Wrap `forward` and not the module, which keeps parameter names and leaves hooks outside."""
    every = 1 if choices.recompute else train.recompute_every
    draws = model.shape.block is not None  # Only a plug-in's block may take random numbers.
    for layer, block in enumerate(model.blocks):
        forward = block.forward
        # The way to the experts breaks the graph, and under recomputation would undo all of it.
        is_broken = choices.layout.expert > 1
        if choices.compile and is_broken:
            forward = compiled(forward)
        if every and layer % every == 0:
            forward = partial(checkpoint, forward, use_reentrant=False, preserve_rng_state=draws)
        if choices.compile and not is_broken:
            forward = compiled(forward)
        block.forward = forward  # type: ignore[method-assign]
    if choices.compile:
        model.ops.compile_loss()
        keep_activations(train.activation_memory_budget, device_type)
