"""The most that a pass holds on a GPU besides the weights and their state."""

from typing import TYPE_CHECKING

from treadle.architecture.block import BlockSpec
from treadle.model.chunks import chunk_rows

if TYPE_CHECKING:
    from treadle.planning.memory import MemoryEstimate

_GRADIENTS_IN_FLIGHT = 0.3  # Of what an uncompiled block keeps.


def gpu_activation_bytes(setting: "MemoryEstimate", tokens: int) -> int:
    """The largest of three moments: the loss, the first backward block, and the pass's end."""
    recipe, item, split = setting.recipe, setting.item_size, setting.layout.tensor
    shape, every = recipe.model.shape(), setting.recompute_every
    blocks, stream = shape.blocks(), 4 * shape.width
    of_whole_rows, tokens = tokens * setting.whole_row_bytes, tokens // setting.layout.context
    kept = sum(
        stream if every and block.layer % every == 0 else _kept(setting, block) for block in blocks
    )
    kept = tokens * (kept + stream + item * shape.width)  # With the final norm.

    head = 0 if recipe.lora and not recipe.lora.row_ids else shape.head().values
    rows = min(tokens, chunk_rows("cuda", shape.vocab_size // split, tokens))
    # Only the Triton loss and the compiled one do without the exponentials in fp32.
    is_one_kernel = recipe.train.kernels == "auto" or setting.is_compiled
    loss = rows * shape.vocab_size * (item if is_one_kernel else item + 4) + tokens * stream
    if recipe.lora:  # The head with its trained rows, whose gradient only `distill` sums whole.
        loss += item * head
    if not recipe.lora or recipe.objective.name == "distill":
        loss += head * (4 + item * (item == 2))  # Its gradient, and a chunk's part of that in bf16.
    loss += item * shape.head().values * setting.casts_weights + of_whole_rows * split

    largest = max(block.gpu_activation_bytes(item, "eager") for block in blocks)
    in_backward = tokens * largest * (bool(every) + _GRADIENTS_IN_FLIGHT) + item * head
    at_end = 0.0
    if not recipe.lora:  # Gradients are whole until FSDP2 has reduced them, or autograd added them.
        in_backward += 4 * max(map(setting.layout.gathered, blocks)) * setting.is_sharded
        tables = sum(spec.values for spec in shape.vocabulary_tables())
        at_end = (4 + item) * tables if setting.is_sharded else 4 * tables
    return int(max(kept + max(loss, in_backward), at_end) / split)


def _kept(setting: "MemoryEstimate", block: BlockSpec) -> float:
    item, budget = setting.item_size, setting.recipe.train.activation_memory_budget
    if not setting.is_compiled:
        return block.gpu_activation_bytes(item, "eager")
    usual = block.gpu_activation_bytes(item, "compiled")
    if budget is None or budget == 1:
        return usual
    least = 4 * block.shape.width  # The budget runs from the block's input to the usual amount.
    return min(block.gpu_activation_bytes(item, "frugal"), least + budget * (usual - least))
