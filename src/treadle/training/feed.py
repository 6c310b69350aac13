"""From rows to the tensors of a forward pass, read ahead on a thread of their own."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Self

import numpy as np
import torch
from torch import Tensor

from treadle.data.batches import end_to_end, lay_out
from treadle.data.order.stages import Reading, Stages
from treadle.data.order.stream import Stream
from treadle.data.repetition import filter_rows
from treadle.data.rows import IGNORED, Batch, Ids, Row
from treadle.model.loss import Targets
from treadle.recipe.data import InstanceFilter
from treadle.training.objectives.means import Means

_STEPS_AHEAD = 2
_NOTHING = Batch(np.zeros((1, 16), np.int64), np.full((1, 16), IGNORED, np.int64), None)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    is_cuda = device.type == "cuda"  # Only a copy from pinned memory leaves the host free.
    return (tensor.pin_memory() if is_cuda else tensor).to(device, non_blocking=is_cuda)


@dataclass(frozen=True)
class MicroBatch:
    """The inputs of one forward pass."""

    tokens: Tensor
    documents: Tensor | None
    targets: Targets
    rows: Sequence[Row] = ()
    """In the order of their targets."""
    groups: Sequence[Sequence[int]] = ()
    """Where rows have partners: for each group, its members' places in `rows`."""
    given: Mapping[str, Tensor] = field(default_factory=dict)
    """What an objective has prepared for its loss."""

    def to(self, device: torch.device) -> Self:
        old = self.targets
        positions, ids = to_device(old.positions, device), to_device(old.ids, device)
        return replace(
            self,
            tokens=to_device(self.tokens, device),
            documents=None if self.documents is None else to_device(self.documents, device),
            targets=replace(old, positions=positions, ids=ids),
        )


@dataclass(frozen=True)
class Packing:
    """How rows become passes."""

    seq_len: int
    sequences: int
    """In one pass, for each worker."""
    length_multiple: int = 1
    fixed_size: bool = False
    """Pad every pass to the full size and give it a mask, so that one compiled graph serves."""
    lengths: Sequence[int] = ()
    """With `fixed_size`, lay each pass out as one sequence instead, padded to the next of these.

    Past the last they double, up to the full size. It suits attention that skips empty blocks.
    """

    def passes(self, rows_by_worker: Sequence[Sequence[Row]]) -> list[MicroBatch]:
        laid_out = [lay_out(rows, self.seq_len, self.sequences) for rows in rows_by_worker if rows]
        return [self._join(batches) for batches in zip_longest(*laid_out, fillvalue=_NOTHING)]

    def idle_pass(self, workers: int = 1) -> MicroBatch:
        """For a rank with fewer passes than others, which must still join their collectives."""
        return self._join([_NOTHING] * workers)

    def _join(self, batches: Sequence[Batch]) -> MicroBatch:
        if is_joined := self.fixed_size and self.lengths:
            batches = list(map(end_to_end, batches))
        sequences, length = np.max([batch.tokens.shape for batch in batches], axis=0).tolist()
        if is_joined:
            length = self._padded(length)
        elif self.fixed_size:
            sequences, length = max(sequences, self.sequences), max(length, self.seq_len)
        length += -length % self.length_multiple

        def stacked(arrays: Sequence[Ids | None], fill: int | Ids) -> Ids:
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
            # Long padding is many documents, or its attention would cost more than the rows'.
            padding = length + np.arange(length) if is_joined else length
            documents = torch.from_numpy(stacked([batch.documents for batch in batches], padding))
        tokens = torch.from_numpy(stacked([batch.tokens for batch in batches], 0))
        targets = stacked([batch.targets for batch in batches], IGNORED)
        rows: list[Row] = []
        groups: list[list[int]] = []
        for batch in batches:
            groups += [[len(rows) + place for place in group] for group in batch.groups]
            rows += batch.rows
        scales = (1.0,) * len(batches)
        return MicroBatch(tokens, documents, Targets.of(targets, scales), rows, groups)

    def _padded(self, tokens: int) -> int:
        length = next((each for each in self.lengths if each >= tokens), self.lengths[-1])
        while length < tokens:
            length *= 2
        full = self.sequences * self.seq_len
        return min(length, full) if tokens <= full else length  # A group of rows may outgrow it.


@dataclass(frozen=True)
class StepRows:
    """What this rank read for one step."""

    step: int
    rows: Sequence[Sequence[Row]]
    """For each local worker."""
    packing: Packing
    passes: list[MicroBatch]
    tokens: int
    filtered: Sequence[bool] = ()
    """With `data.instance_filter`: for each row as read, whether it has lost its targets."""

    @classmethod
    def of(cls, step: int, rows: Sequence[Sequence[Row]], packing: Packing) -> Self:
        tokens = sum(len(member.tokens) for own in rows for row in own for member in row.group)
        return cls(step, rows, packing, packing.passes(rows), tokens)

    def with_rows(self, rows: Sequence[Sequence[Row]]) -> Self:
        return replace(self.of(self.step, rows, self.packing), filtered=self.filtered)


@dataclass(frozen=True)
class StepBatch:
    """This rank's part of one step."""

    passes: list[MicroBatch]
    scales: tuple[float, ...]
    """For each local worker, what turns a summed loss into the mean that it minimises."""
    tokens: int
    """Over all ranks. Independent workers count as if all had read as many as this rank's."""
    means: Means = field(default_factory=Means)


@dataclass(frozen=True)
class DataParallelRanks:
    """Reader i of n takes rows i, i + n, ... of each batch."""

    mine: range
    count: int


class Feed:
    def __init__(
        self,
        stream: Stream,
        row_offset: int,
        stages: Stages,
        readers: DataParallelRanks,
        packing: Callable[[Reading], Packing],
        instance_filter: InstanceFilter | None = None,
    ) -> None:
        self._stream, self._row_offset, self._stages = stream, row_offset, stages
        self._readers, self._packing, self._filter = readers, packing, instance_filter
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="feed")
        self._ahead: dict[int, Future[StepRows]] = {}

    def take(self, step: int) -> StepRows:
        for coming in range(step, step + 1 + _STEPS_AHEAD):
            if coming not in self._ahead:
                self._ahead[coming] = self._thread.submit(self._read, coming)
        return self._ahead.pop(step).result()

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _read(self, step: int) -> StepRows:
        numbers = self._stages.rows(step, self._row_offset)
        rows = [self._stream.rows(numbers[i :: self._readers.count]) for i in self._readers.mine]
        filtered = [hit for own in rows for hit in filter_rows(own, self._filter)]
        read = StepRows.of(step, rows, self._packing(self._stages.at(step)))
        return replace(read, filtered=filtered)
