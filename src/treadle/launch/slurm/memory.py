"""How much of a node's memory a job asks for. A cluster's default may be a GiB or two a core."""

import math

from treadle.data.corpus import expects_examples
from treadle.data.order.stages import readings_of
from treadle.launch.slurm.options import SlurmOptions
from treadle.parallel.layout import choose_layout
from treadle.planning.memory import GIB, MemoryEstimate, checkpoint_bytes, stored_values
from treadle.planning.second_model import second_bytes
from treadle.recipe.schema import Recipe

# Python, PyTorch and the rows in flight; on a GPU also CUDA, NCCL and the compiler's processes.
_CPU_PROCESS, _GPU_PROCESS = 2 * GIB, 16 * GIB
_MARGIN = 1.5
_LARGE_GPU = 192 * GIB  # The larger the card, the fewer the shards, and the more each offloads.


def training_gib(recipe: Recipe, options: SlurmOptions) -> int:
    """The host memory for each node of the job that trains a resolved recipe."""
    ranks = options.processes_per_node
    on_gpus = _uses_gpus(recipe, options)
    memory, second = _LARGE_GPU if on_gpus else math.inf, second_bytes(recipe)
    layout = choose_layout(recipe, options.processes, ranks, memory, second)
    if on_gpus:
        process = _GPU_PROCESS
        held = checkpoint_bytes(recipe) / options.nodes  # All ranks share the saving.
        if recipe.parallel.cpu_offload:
            offloaded = 4 * sum(stored_values(recipe)) + second
            held += ranks * offloaded * layout.share_of(recipe.model.shape())
    else:
        process = _CPU_PROCESS
        setting = MemoryEstimate(recipe, layout, "cpu", "fp32", expects_examples(recipe))
        stages = setting.in_each(readings_of(recipe))
        held = ranks * max(sum(s.memory(s.micro_batch_size(math.inf)).values()) for s in stages)
    # Samples and inline benchmarks read the whole model on one rank.
    return math.ceil((ranks * process + _MARGIN * max(held, _model_bytes(recipe))) / GIB)


def evaluation_gib(recipe: Recipe, options: SlurmOptions) -> int:
    """The host memory for the job of one process that scores a checkpoint."""
    process = _GPU_PROCESS if _uses_gpus(recipe, options) else _CPU_PROCESS
    return math.ceil((process + _MARGIN * _model_bytes(recipe)) / GIB)


def _uses_gpus(recipe: Recipe, options: SlurmOptions) -> bool:
    return recipe.train.device == "cuda" or (options.has_gpus and recipe.train.device == "auto")


def _model_bytes(recipe: Recipe) -> int:
    return 4 * recipe.model.shape().parameters
