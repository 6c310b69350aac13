"""From rows to the tensors of a forward pass, read ahead on a thread of their own."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Self

import numpy as np
import torch
from torch import Tensor

from treadle.data.batches import lay_out
from treadle.data.order.stream import Stream
from treadle.data.rows import IGNORED, Batch, Ids, Row
from treadle.model.loss import Targets
from treadle.parallel.world import World

_STEPS_AHEAD = 2
_NOTHING = Batch(np.zeros((1, 16), np.int64), np.full((1, 16), IGNORED, np.int64), None)


@dataclass(frozen=True)
class MicroBatch:
    """The inputs of one forward pass."""

    tokens: Tensor
    documents: Tensor | None
    targets: Targets

    def to(self, device: torch.device, scales: tuple[float, ...]) -> Self:
        def move(tensor: Tensor) -> Tensor:
            is_cuda = device.type == "cuda"  # Only a copy from pinned memory leaves the host free.
            return (tensor.pin_memory() if is_cuda else tensor).to(device, non_blocking=is_cuda)

        old = self.targets
        targets = Targets(move(old.positions), move(old.ids), old.counts, scales)
        documents = None if self.documents is None else move(self.documents)
        return replace(self, tokens=move(self.tokens), documents=documents, targets=targets)


@dataclass(frozen=True)
class Packing:
    """How rows become passes."""

    seq_len: int
    sequences: int
    """In one pass, for each worker."""
    length_multiple: int = 1
    fixed_size: bool = False
    """Pad every pass to the full size and give it a mask, so that one compiled graph serves."""

    def passes(self, rows_by_worker: Sequence[Sequence[Row]]) -> list[MicroBatch]:
        laid_out = [lay_out(rows, self.seq_len, self.sequences) for rows in rows_by_worker if rows]
        return [self._join(batches) for batches in zip_longest(*laid_out, fillvalue=_NOTHING)]

    def idle_pass(self, workers: int = 1) -> MicroBatch:
        """For a rank with fewer passes than others, which must still join their collectives."""
        return self._join([_NOTHING] * workers)

    def _join(self, batches: Sequence[Batch]) -> MicroBatch:
        sequences, length = np.max([batch.tokens.shape for batch in batches], axis=0).tolist()
        if self.fixed_size:
            sequences, length = self.sequences, max(length, self.seq_len)
        length += -length % self.length_multiple

        def stacked(arrays: Sequence[Ids | None], fill: int) -> Ids:
            only, *others = arrays
            if not others and only is not None and only.shape == (sequences, length):
                return only
            joined = np.full((len(arrays), sequences, length), fill, np.int64)
            for target, array in zip(joined, arrays, strict=True):
                if array is not None:
                    target[: array.shape[0], : array.shape[1]] = array
            return joined.reshape(-1, length)

        documents = None
        if self.fixed_size or any(batch.documents is not None for batch in batches):
            documents = torch.from_numpy(stacked([batch.documents for batch in batches], length))
        tokens = torch.from_numpy(stacked([batch.tokens for batch in batches], 0))
        targets = stacked([batch.targets for batch in batches], IGNORED)
        return MicroBatch(tokens, documents, Targets.of(targets, (1.0,) * len(batches)))


@dataclass(frozen=True)
class StepBatch:
    """This rank's part of one step."""

    passes: list[MicroBatch]
    scales: tuple[float, ...]
    """For each local worker, what turns a summed loss into the mean that it minimises."""
    tokens: int
    """Over all ranks."""


@dataclass(frozen=True)
class DataParallelRanks:
    """Reader i of n takes rows i, i + n, ... of each batch."""

    mine: range
    count: int
    are_independent: bool
    """Each has a loss of its own, as under gossip, and not a part of the batch's."""


class Feed:
    def __init__(
        self,
        stream: Stream,
        row_offset: int,
        batch_size: int,
        readers: DataParallelRanks,
        packing: Packing,
        world: World,
    ) -> None:
        self._stream, self._row_offset, self._batch_size = stream, row_offset, batch_size
        self._readers, self._packing, self._world = readers, packing, world
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="feed")
        self._ahead: dict[int, Future[tuple[list[MicroBatch], int]]] = {}

    def take(self, step: int) -> StepBatch:
        for coming in range(step, step + 1 + _STEPS_AHEAD):
            if coming not in self._ahead:
                self._ahead[coming] = self._thread.submit(self._read, coming)
        passes, tokens = self._ahead.pop(step).result()
        workers = len(self._readers.mine)
        counts = [sum(each.targets.counts[slot] for each in passes) for slot in range(workers)]
        by_rank = self._world.gather_counts([len(passes), tokens, sum(counts)])
        # The ranks of one tensor-parallel group read the same rows.
        by_reader = np.array(by_rank)[:: self._world.size * workers // self._readers.count]
        _, all_tokens, all_targets = by_reader.sum(axis=0).tolist()
        if self._readers.are_independent:
            scales = tuple(1 / max(1, count) for count in counts)
        else:
            scales = (self._readers.count / max(1, all_targets),)  # FSDP2 averages over readers.
        missing = int(by_reader[:, 0].max()) - len(passes)
        return StepBatch(
            passes + [self._packing.idle_pass(workers) for _ in range(missing)], scales, all_tokens
        )

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _read(self, step: int) -> tuple[list[MicroBatch], int]:
        first = self._row_offset + (step - 1) * self._batch_size
        numbers = range(first, first + self._batch_size)
        rows = [self._stream.rows(numbers[i :: self._readers.count]) for i in self._readers.mine]
        return self._packing.passes(rows), sum(len(row.tokens) for own in rows for row in own)
