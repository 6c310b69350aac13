"""Which runs take their steps as a CUDA graph. Nothing here imports torch."""

from treadle.planning.memory import MemoryEstimate
from treadle.recipe.plugin_uses import plugin_uses

_MOST_PARAMETERS = 200e6  # Beyond this the kernels take longer than launching them does.
_SHARE_OF_MEMORY = 1 / 3  # A graph keeps its activations, while validation and probes need others.


def suits_graph(estimate: MemoryEstimate, device_bytes: float) -> bool:
    """Whether a step is small, has fixed shapes, and needs nothing of Python or of other ranks."""
    recipe, layout, shape = estimate.recipe, estimate.layout, estimate.recipe.model.shape()
    return (
        estimate.device_type == "cuda"
        and recipe.train.kernels == "auto"
        and layout.readers * layout.per_reader == 1
        and recipe.objective.name == "next_token"
        and not estimate.has_examples
        and not (plugin_uses(recipe) or recipe.float8 or recipe.parallel.cpu_offload)
        and not (recipe.gossip and recipe.gossip.scheme == "atc")
        and not shape.experts  # A graph would go past their balancing, in the objective.
        and shape.parameters <= _MOST_PARAMETERS
        and estimate.fits(estimate.micro_batch_size(device_bytes), _SHARE_OF_MEMORY * device_bytes)
    )
