"""Building and loading the frozen model that an objective compares with."""

from dataclasses import dataclass, replace

import torch
from torch import nn

from treadle.architecture.shape import Shape
from treadle.formats.token_rows import GrownWeights
from treadle.kernels.comparison import as_far_as_they_agree
from treadle.kernels.limits import has_known_options
from treadle.kernels.selection import Kernels, has_fusable_blocks
from treadle.model.attention import FLEX_HEAD_DIMS
from treadle.model.decoder import Decoder
from treadle.parallel import sharding
from treadle.parallel.mesh import Mesh
from treadle.parallel.slices import ParameterSlice
from treadle.parallel.world import World
from treadle.planning.base_model import require_unchanged
from treadle.planning.preflight import ResolvedRun
from treadle.planning.second_model import second_shape
from treadle.planning.vocabulary import new_ids
from treadle.recipe.schema import Recipe
from treadle.training.choices import HardwarePlan


@dataclass(frozen=True)
class FrozenModel:
    model: Decoder
    parts: list[ParameterSlice]

    def load(self, prepared: ResolvedRun, world: World) -> None:
        """Each rank reads only its own slices."""
        assert prepared.second_model is not None
        recipe, stored = prepared.recipe, prepared.second_model.stored
        weights = stored.weights(world.rank, world.size)
        if recipe.objective.other_model is None:  # The trained model as it began, new rows and all.
            new, rows = new_ids(recipe, prepared.tokenizer, stored), prepared.shape.vocab_size
            if new or rows > stored.shape.vocab_size:
                weights = GrownWeights(weights, stored.shape, rows, new, recipe.seed)
        for part in self.parts:
            part.weight.copy_(weights.read(part.name, part.region))
        require_unchanged(stored, prepared.second_model.fingerprint)


def build_second_model(
    recipe: Recipe, choices: HardwarePlan, world: World, mesh: Mesh | None
) -> FrozenModel | None:
    """Its blocks' matrices are held in the run's precision. They are allocated, and not yet set."""
    if (shape := second_shape(recipe)) is None:
        return None
    layout, offloads, kernels = choices.layout, recipe.parallel.cpu_offload, choices.kernels
    if shape != recipe.model.shape():
        kernels = _kernels_for(shape, choices, recipe.data.seq_len)
    is_wrapped = mesh is not None and (layout.shares_gradients or offloads)
    with torch.device("meta"):
        model = Decoder(shape, choices.dtype).eval()
        kernels.install(model, world.device.type)
        if mesh:
            mesh.split(model)
        for name, parameter in list(model.named_parameters()):
            # A reference must round only what the trained model does, or the two would begin apart.
            kind = model.table[name].kind
            is_exact = kind == "embedding" and not recipe.objective.teacher
            is_exact = (
                is_exact or kind not in ("embedding", "head", "matrices")
            ) and not is_wrapped
            dtype = torch.float32 if is_exact else choices.dtype
            owner, _, attribute = name.rpartition(".")
            frozen = nn.Parameter(parameter.to(dtype), requires_grad=False)
            setattr(model.get_submodule(owner), attribute, frozen)
    if mesh and is_wrapped:
        sharding.shard(model, mesh, recipe.parallel)
    model.to_empty(device="cpu" if offloads else world.device)
    return FrozenModel(model, sharding.locate_parts(model, layout, world.rank))


def _kernels_for(shape: Shape, choices: HardwarePlan, seq_len: int) -> Kernels:
    """Those of the trained model's kernels that serve another shape too."""
    chosen = choices.kernels
    kernels = replace(
        chosen,
        flex_attention=chosen.flex_attention and shape.head_dim in FLEX_HEAD_DIMS,
        blocked_attention=chosen.blocked_attention and shape.has_plain_softmax,
        fused=chosen.fused and has_known_options(shape) and has_fusable_blocks(shape),
    )
    if not kernels.are_available(choices.dtype, shape.head_dim):
        kernels = replace(kernels, blocked_attention=False, fused=False)
    return as_far_as_they_agree(kernels, shape, seq_len, masked=True)
