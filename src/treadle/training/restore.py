"""Setting a worker's weights, moments and place in the data as a run starts."""

from copy import deepcopy
from pathlib import Path

from treadle.checkpoint.manifest import FrozenBase, RunState
from treadle.checkpoint.reader import StoredCheckpoint, open_checkpoint, tensor_key
from treadle.console import note
from treadle.data.order.stream import Stream
from treadle.formats.find import StoredModel
from treadle.formats.frozen_base import find_frozen_base, frozen_weights, name_base
from treadle.formats.token_rows import GrownWeights
from treadle.model.init import RandomWeights
from treadle.model.weights import AVERAGE, WEIGHTS, Weights
from treadle.parallel.slices import LATENT, ParameterSlice
from treadle.parallel.world import World
from treadle.planning.base_model import require_unchanged
from treadle.planning.position import open_stream
from treadle.planning.preflight import ResolvedRun
from treadle.planning.vocabulary import new_ids, warn_about_unwritten
from treadle.recipe.schema import Recipe
from treadle.training.worker import Worker
from treadle.transforms.frozen import saves_frozen
from treadle.transforms.lora import set_frozen


def trained_parts(worker: Worker, recipe: Recipe) -> list[ParameterSlice]:
    return [part for part in worker.parts if part.parameter.requires_grad or not recipe.lora]


def load_frozen(worker: Worker, checkpoint: StoredCheckpoint, recipe: Recipe) -> None:
    """What LoRA does not train, from the checkpoint or from the base that it names."""
    if recipe.lora:
        weights = frozen_weights(checkpoint, recipe)
        for part in worker.parts:
            if not part.parameter.requires_grad:
                set_frozen(part, weights)


def base_to_name(
    prepared: ResolvedRun, checkpoint: StoredCheckpoint | None, run: Path
) -> FrozenBase | None:
    """For the manifests of a run that starts from `checkpoint`. None if they hold all weights."""
    recipe, base = prepared.recipe, prepared.base
    if checkpoint:
        if (named := checkpoint.manifest.base) is None:
            return None
        return name_base(find_frozen_base(checkpoint, recipe), range(*named.new_ids), run)
    if base is None or saves_frozen(recipe):
        return None
    return name_base(base, new_ids(recipe, prepared.tokenizer, base), run)


def load_tensors(worker: Worker, checkpoint: StoredCheckpoint) -> None:
    """Each rank reads only its own slices, whatever the layout that wrote them."""
    worker.finish_transfers()
    for part in trained_parts(worker, checkpoint.recipe):
        for role, tensor in part.tensors().items():
            key = tensor_key(part.worker, role, part.name)
            if role in (LATENT, AVERAGE) and not checkpoint.has(key):
                key = tensor_key(part.worker, WEIGHTS, part.name)
            if part.weight.numel():
                tensor.copy_(checkpoint.read(key, part.region[: tensor.dim()]))
        for role, tensor in part.shared.items():
            tensor.copy_(checkpoint.read(tensor_key(0, role, part.name), part.region))


def set_first_tensors(worker: Worker, prepared: ResolvedRun) -> None:
    recipe, base, world = prepared.recipe, prepared.base, worker.world
    earlier = open_checkpoint(base.checkpoint) if base and base.checkpoint else None
    if earlier and recipe.model.carry.optimizer:
        note(f"Taking the weights and the optimizer's state from {earlier.path}.")
        earlier.verify(world.rank, world.size)
        load_frozen(worker, earlier, recipe)
        load_tensors(worker, earlier)
        return
    table = {part.name: part.spec for part in worker.parts}
    random = RandomWeights(prepared.shape, recipe.model.init, recipe.seed, table)
    trained, in_base = (
        (_base_weights(prepared, base, world), prepared.shape.tensors()) if base else (random, {})
    )
    for part in worker.parts:
        if recipe.lora and not part.parameter.requires_grad:
            set_frozen(part, trained)
            continue
        part.master.copy_(
            (trained if part.name in in_base else random).read(part.name, part.region)
        )
        if AVERAGE in part.state:
            part.state[AVERAGE].copy_(part.master)
    if worker.exchange:
        worker.exchange.start()
    if base:
        require_unchanged(base, prepared.base_fingerprint)
    if base and earlier and earlier.recipe.quantize and recipe.quantize:
        if not base.is_checkpoint:
            earlier.verify(world.rank, world.size)
        _take_over_latents(worker, earlier)


def _base_weights(prepared: ResolvedRun, base: StoredModel, world: World) -> Weights:
    recipe, rows = prepared.recipe, prepared.shape.vocab_size
    new = new_ids(recipe, prepared.tokenizer, base)
    warn_about_unwritten(prepared.tokenizer, new, prepared.corpus)
    weights = base.weights(world.rank, world.size)
    if rows > base.shape.vocab_size:
        note(f"The embedding grows from {base.shape.vocab_size:,} to {rows:,} rows.")
    elif not new:
        return weights
    return GrownWeights(weights, base.shape, rows, new, recipe.seed)


def _take_over_latents(worker: Worker, checkpoint: StoredCheckpoint) -> None:
    """Quantizing weights that are quantized already would move them off what was trained."""
    for part in worker.parts:
        # A run's `model/` may have outlived its own checkpoint, and this be an older one.
        if LATENT in part.state and part.master.cpu().equal(
            checkpoint.read(tensor_key(0, WEIGHTS, part.name), part.region)
        ):
            part.master.copy_(checkpoint.read(tensor_key(0, LATENT, part.name), part.region))


def first_position(
    prepared: ResolvedRun, checkpoint: StoredCheckpoint | None
) -> tuple[RunState, Stream]:
    """From the run's own checkpoint, or as `model.carry` says."""
    recipe, carry = prepared.recipe, prepared.recipe.model.carry
    state, reader = RunState(), checkpoint
    if checkpoint:
        state = deepcopy(checkpoint.manifest.state)
    elif prepared.base and prepared.base.checkpoint:
        earlier = open_checkpoint(prepared.base.checkpoint)
        reader = earlier if carry.data else None
        seed = earlier.manifest.stream["seed"]
        if carry.data and seed != recipe.seed and "seed" in recipe.model_fields_set:
            note(f"model.carry.data: the rows go on in the order of seed {seed}.")
        if carry.step:
            state = RunState(earlier.step, earlier.step + 1, earlier.manifest.state.tokens)
    stream, state.row_offset = open_stream(prepared, state.step, reader)
    return state, stream
