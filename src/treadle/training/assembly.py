"""Building a worker: the model on the meta device, its transforms in order, then its weights."""

from functools import partial

import torch
from torch.utils.checkpoint import checkpoint

from treadle.kernels.compiling import compiled, keep_activations
from treadle.model.decoder import Decoder
from treadle.model.steps import StepAction
from treadle.optim.optimizer import Optimizer
from treadle.parallel import experts, gossip, sharding, tensor
from treadle.parallel.mesh import Mesh
from treadle.parallel.slices import ParameterSlice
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
    is_spread = not recipe.gossip and (world.size > 1 or recipe.parallel.cpu_offload)
    mesh = Mesh(choices.layout, world) if is_spread else None
    place = _place_gossiping if recipe.gossip else partial(_place_together, mesh=mesh)
    parts, readers = place(model, recipe, choices, world, actions)

    group = None if readers.are_independent else world.everyone
    if recipe.quantize:
        actions.append(FewLevels(parts, recipe.quantize, group))
    if recipe.train.average:
        actions.append(WeightAverage(parts))
    optimizer = Optimizer(parts, recipe.optimizer, choices.dtype, group, world.per_node)
    second = build_second_model(recipe, choices, world, mesh)
    frozen = second.model if second else None
    objective = build_objective(Context(recipe, model, world, readers, frozen))
    if model.shape.experts:
        balance = Balance(recipe, world)
        balance.add_to(objective)
        actions.append(balance)
        parts = [*parts, balance.loads]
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
) -> tuple[list[ParameterSlice], DataParallelRanks]:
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
    reader = world.rank // layout.per_reader
    return parts, DataParallelRanks(
        range(reader, reader + 1), layout.readers, are_independent=False
    )


def _place_gossiping(
    model: Decoder, recipe: Recipe, choices: HardwarePlan, world: World, actions: list[StepAction]
) -> tuple[list[ParameterSlice], DataParallelRanks]:
    """This process's share of the workers, packed into one model."""
    assert recipe.gossip is not None
    count = recipe.gossip.workers // world.size
    workers = range(world.rank * count, (world.rank + 1) * count)
    with torch.device("meta"):
        gossip.pack_workers(model, count)
    _recompute_and_compile(model, recipe.train, choices, world.device.type)
    model.to_empty(device=world.device)
    actions.append(gossip.Exchange(model, recipe.gossip, workers, world))
    readers = DataParallelRanks(workers, recipe.gossip.workers, are_independent=True)
    return gossip.locate_packed_parts(model, workers), readers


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
