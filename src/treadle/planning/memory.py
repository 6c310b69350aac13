"""An estimate of one device's peak memory in training. Nothing here imports torch."""

import math
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from treadle.architecture.shape import Shape
from treadle.data.order.stages import Reading
from treadle.kernels.limits import expects_arena, expects_fusing
from treadle.model.chunks import MASK_QUERIES, WHOLE_MASK_QUERIES, chunk_rows, divergence_rows
from treadle.parallel.layout import DeviceLayout
from treadle.parallel.traffic import kept_for_exchanges
from treadle.planning.gpu_activations import gpu_activation_bytes
from treadle.planning.second_model import second_shape
from treadle.plugins.choosing import chosen_class
from treadle.recipe.schema import Recipe
from treadle.transforms.frozen import (
    NF4_BLOCK,
    NF4_BLOCK_BYTES,
    adapter_specs,
    frozen_bytes,
    saves_frozen,
)

GIB = 1 << 30
_USABLE = 0.8  # Of a device's memory. The rest covers the runtime and this estimate's error.
_HEAP_OVERHEAD, _ARENA_OVERHEAD = 1.25, 1.1  # Gaps between the blocks, which are never returned.
# Beyond these a larger micro-batch is no faster.
_TOKENS_AT_ONCE = {"cpu": 4096, "mps": 16_384, "cuda": 131_072}
_DIVERGENCE_TENSORS = 10  # At most, each with the size of its rows' logits.


@dataclass(frozen=True)
class MemoryEstimate:
    """A resolved recipe on some hardware."""

    recipe: Recipe
    layout: DeviceLayout
    device_type: str
    precision: str
    has_examples: bool
    stage: Reading | None = None
    """Default: the steps before any stage."""
    is_compiled: bool = False
    recompute: bool = False
    """Whether all blocks are recomputed, whatever the recipe says."""

    @property
    def reading(self) -> Reading:
        return self.stage or Reading.before_stages(self.recipe)

    def in_each(self, readings: Iterable[Reading]) -> list["MemoryEstimate"]:
        return [replace(self, stage=reading) for reading in readings]

    @property
    def packed_workers(self) -> int:
        return self.recipe.workers // self.layout.workers

    @property
    def recompute_every(self) -> int:
        return 1 if self.recompute else self.recipe.train.recompute_every

    @property
    def is_sharded(self) -> bool:
        """Whether FSDP2 holds the weights, which it does for replicas too."""
        return self.layout.shares_gradients or self.recipe.parallel.cpu_offload

    @property
    def casts_weights(self) -> bool:
        """Whether each matmul makes a bf16 copy of its weight."""
        return self.precision == "bf16" and not self.is_sharded and self._frozen_type == "fp32"

    @property
    def _frozen_type(self) -> str:
        return self.recipe.lora.base_in(self.precision) if self.recipe.lora else "fp32"

    @property
    def whole_row_bytes(self) -> int:
        """For each token, under context parallelism: its final state and routers' logits, thrice.

        They are gathered, selected, and get a gradient.
        """
        if self.layout.context == 1:
            return 0
        shape = self.recipe.model.shape()
        logits = sum(block.experts.count for block in shape.blocks() if block.experts)
        return 3 * (self.item_size * shape.width + 4 * logits)

    def fitted(self, device_bytes: float) -> "MemoryEstimate":
        """With recomputation, if the micro-batch is `auto` and none would fit without."""
        smallest, recomputing = self.packed_workers, replace(self, recompute=True)
        if self.recipe.train.micro_batch_size != "auto" or self.fits(smallest, device_bytes):
            return self
        # Even without the margin, it is the run's only chance.
        return recomputing if sum(recomputing.memory(smallest).values()) <= device_bytes else self

    def memory(self, micro_batch_size: int) -> dict[str, int]:
        """Bytes, by what they hold."""
        held = self._for_parameters | self._for_activations(micro_batch_size)
        return held | self._for_second_model(micro_batch_size)

    def micro_batch_size(self, device_bytes: float) -> int:
        """The recipe's, or the largest useful one that fits; failing that, the smallest."""
        workers = self.packed_workers
        rows = math.ceil(self.reading.batch_size / self.layout.readers / workers)
        rows *= self.recipe.objective.rows_per_example
        if (stated := self.recipe.train.micro_batch_size) != "auto":
            stated = stated * self.recipe.data.seq_len // self.reading.seq_len  # As many tokens.
            return workers * min(rows, max(1, stated // workers))
        useful = _TOKENS_AT_ONCE[self.device_type] * self.layout.context
        each = max(1, min(rows, useful // self.reading.seq_len // workers))
        if each > 1 and not self.fits(each * workers, device_bytes):
            each = 1 + bisect_left(
                range(2, each), True, key=lambda size: not self.fits(size * workers, device_bytes)
            )
        return workers * math.ceil(rows / math.ceil(rows / each))  # Passes of even size.

    def fits(self, micro_batch_size: int, device_bytes: float) -> bool:
        return sum(self.memory(micro_batch_size).values()) <= _USABLE * device_bytes

    @cached_property
    def _for_parameters(self) -> dict[str, int]:
        recipe, layout, shape = self.recipe, self.layout, self.recipe.model.shape()
        weights, gradients, optimizer = stored_values(recipe)
        share = 4 * self.packed_workers * layout.share_of(shape)
        if recipe.parallel.cpu_offload and self.device_type != "cpu":
            share = 0
        gathered = 0.0
        blocks = [layout.gathered(block) for block in shape.blocks()]
        if self.is_sharded:
            frees = recipe.parallel.reshard_after_forward and layout.shards > 1
            tables = shape.parameters - sum(block.parameters for block in shape.blocks())
            size = NF4_BLOCK_BYTES / NF4_BLOCK if self._frozen_type == "nf4" else self.item_size
            gathered = self.item_size * tables + size * sum(
                sorted(blocks)[-2:] if frees else blocks
            )
            if self.device_type != "cuda":  # There they count with the pass, at their moment.
                gathered += 4 * (tables + 2 * max(blocks))  # Gradients before their reduction.
        elif self.casts_weights:
            every = self.recompute_every if self.device_type == "cuda" else 0
            dropped = sum(blocks[::every]) - max(blocks) if every else 0
            gathered = 2 * (sum(blocks) - dropped) * self.packed_workers
        optimizer += _for_exchanges(recipe, self.packed_workers) // self.packed_workers
        saved = checkpoint_bytes(recipe) / 4 if recipe.lora else weights + optimizer
        weights += frozen_bytes(shape, self._frozen_type) // 4 - shape.parameters
        if self._frozen_type not in ("fp32", self.precision):  # Widened, one matrix at a time.
            widened = [*shape.matrices(), *([shape.head()] if self.precision == "fp32" else [])]
            gathered += (2 + self.item_size) * max(spec.values for spec in widened)
        held = {
            "weights": int(share * weights + gathered / layout.tensor),
            "gradients": int(share * gradients),
            "optimizer": int(share * optimizer),
        }
        if self.device_type == "cpu":  # The copy that is being written lies in host memory.
            held["checkpoint"] = int(share * saved)
        return held

    def _for_activations(self, micro_batch_size: int) -> dict[str, int]:
        shape, item = self.recipe.model.shape(), self.item_size
        tokens = micro_batch_size * self.reading.seq_len
        if self.device_type == "cuda":
            return {"activations": gpu_activation_bytes(self, tokens)} | self._for_masks(tokens)
        is_fused = self.device_type == "cpu" and expects_fusing(self.recipe, self.layout)
        blocks = [block.activation_bytes(item, is_fused=is_fused) for block in shape.blocks()]
        every = self.recompute_every
        recomputed = blocks[::every] if every else []
        kept = sum(blocks) - sum(recomputed) + (len(recomputed) + 4) * 4 * shape.width
        head = shape.vocab_size // self.layout.tensor
        logits = min(tokens, chunk_rows(self.device_type, head, tokens)) * head * item
        if self.device_type != "cpu":
            logits += logits // item * 4  # Their exponentials in fp32.
        loss = logits + head * shape.width * (4 + 2 * item - 4 * (item == 4))
        loss += tokens * self.whole_row_bytes
        ranks = self.layout.per_reader
        in_backward = tokens * max(blocks) * (1.5 if recomputed else 0.5) / ranks
        peak = tokens * kept / ranks + max(loss, in_backward)
        if self.device_type == "cpu":
            peak *= _ARENA_OVERHEAD if expects_arena(self.recipe) else _HEAP_OVERHEAD
        return {"activations": int(peak)} | self._for_masks(tokens)

    def _for_second_model(self, micro_batch_size: int) -> dict[str, int]:
        """Its forward pass ends before the trained model's begins, and keeps no activations."""
        if (shape := self._second_shape) is None:
            return {}
        layout, settings, item = self.layout, self.recipe.parallel, self.item_size
        values = shape.parameters * layout.share_of(shape) * layout.tensor
        if settings.cpu_offload and self.device_type != "cpu":
            values = 0
        if self.is_sharded:
            blocks = sorted(map(layout.gathered, shape.blocks()))
            frees = settings.reshard_after_forward and layout.shards > 1
            values += shape.parameters - sum(block.parameters for block in shape.blocks())
            values += sum(blocks[-2:] if frees else blocks)
        weights = int(item * values / layout.tensor)
        if not self.recipe.objective.teacher:
            return {"reference": weights}
        tokens, head = micro_batch_size * self.reading.seq_len, shape.vocab_size
        logits = item * min(tokens, chunk_rows(self.device_type, head)) * head
        in_fp32 = 4 * _DIVERGENCE_TENSORS * min(tokens, divergence_rows(self.device_type, head))
        return {"teacher": weights + item * tokens * shape.width + logits + in_fp32 * head}

    @cached_property
    def _second_shape(self) -> Shape | None:
        return second_shape(self.recipe)

    def _for_masks(self, tokens: int) -> dict[str, int]:
        """A dense one, which is counted even where FlexAttention will need none."""
        if not (self.recipe.data.document_masking or self.has_examples):
            return {}
        length = self.reading.seq_len
        queries = length if length <= WHOLE_MASK_QUERIES else MASK_QUERIES
        return {"masks": tokens * queries * (self.item_size + 1)}

    @property
    def item_size(self) -> int:
        return 2 if self.precision == "bf16" else 4


def stored_values(recipe: Recipe) -> tuple[int, int, int]:
    """How many weights, gradients and values of the optimizer one worker has."""
    shape = recipe.model.shape()
    weights = trained = shape.parameters
    in_matrices = sum(spec.values for spec in shape.matrices())
    if recipe.lora:
        specs = adapter_specs(shape, recipe.lora)
        trained = sum(spec.values for spec in specs)
        in_matrices = sum(spec.values for spec in specs if spec.kind == "matrices")
        weights += trained
    optimizer = 2 * trained
    if recipe.optimizer.plugin_name:
        optimizer = len(chosen_class("optimizer", recipe.optimizer).state_names) * trained
    optimizer -= in_matrices if recipe.optimizer.name == "muon" else 0
    optimizer += in_matrices if recipe.quantize else 0
    optimizer += weights if recipe.train.average else 0
    return weights, trained, optimizer


def checkpoint_bytes(recipe: Recipe) -> int:
    weights, trained, optimizer = stored_values(recipe)
    if recipe.lora:
        base = recipe.lora.base_in(recipe.train.precision.replace("auto", "fp32"))
        frozen = frozen_bytes(recipe.model.shape(), base) if saves_frozen(recipe) else 0
        return frozen + 4 * (trained + optimizer)
    return 4 * ((weights + optimizer) * recipe.workers + _for_exchanges(recipe, recipe.workers))


def _for_exchanges(recipe: Recipe, workers: int) -> int:
    """How many values so many workers keep between them."""
    if recipe.exchange is None:
        return 0
    each, once = kept_for_exchanges(recipe.exchange, recipe.model.shape())
    return workers * each + once
