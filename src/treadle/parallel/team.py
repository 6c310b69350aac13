"""Ranks that hold the whole model between them, and share out work on whole matrices."""

from collections.abc import Callable, Sequence

import torch.distributed as dist
from torch import Tensor

from treadle.parallel.slices import ParameterSlice

Box = tuple[tuple[int, int], ...]
"""Where a slice starts and stops, in each dimension."""


class Team:
    """The fewest neighbours that fill a node and hold every slice.

    Further teams repeat the work, which spares the slower links between nodes.
    """

    def __init__(
        self, parts: Sequence[ParameterSlice], group: dist.ProcessGroup | None, per_node: int
    ) -> None:
        own = [tuple((extent.start, extent.stop) for extent in part.region) for part in parts]
        by_rank, rank = [own] * (group.size() if group else 1), group.rank() if group else 0
        if group is not None:
            dist.all_gather_object(by_rank, own, group=group)
        by_part: list[tuple[Box, ...]] = list(zip(*by_rank, strict=True))
        ranks, layouts = len(by_rank), set(by_part)
        self.size = next(
            size
            for size in range(min(per_node, ranks), ranks + 1)
            if ranks % size == 0 and all(_is_repeated(boxes, size) for boxes in layouts)
        )
        self._group, self._me = group, rank % self.size
        self._first = rank - self._me
        self.boxes = {part: boxes[: self.size] for part, boxes in zip(parts, by_part, strict=True)}
        """What each member holds of a part."""

    def apply(self, change: Callable[[Tensor], None], stack: Tensor, like: ParameterSlice) -> None:
        """Change in place the whole tensors of which `stack` has slices, each on one member.

        A value travels to that member at most once, and comes back once to each that holds it.
        """
        boxes, me = self.boxes[like], self._me
        shares = stack.tensor_split(self.size)
        others = [member for member in range(self.size) if member != me]
        whole = stack.new_empty(len(shares[me]), *like.size)
        places = [whole[(slice(None), *(slice(*extent) for extent in box))] for box in boxes]

        def is_needed(holder: int, owner: int) -> bool:
            return boxes[holder] != boxes[owner] and boxes.index(boxes[holder]) == holder

        heard = {m: stack.new_empty(places[m].shape) for m in others if is_needed(m, me)}
        self._exchange({m: shares[m] for m in others if is_needed(me, m)}, heard)
        for member, values in (heard | {me: shares[me]}).items():
            places[member].copy_(values)
        heard.clear()
        change(whole)
        shares[me].copy_(places[me])
        self._exchange({m: places[m].contiguous() for m in others}, {m: shares[m] for m in others})

    def _exchange(self, sent: dict[int, Tensor], received: dict[int, Tensor]) -> None:
        messages = [
            dist.P2POp(operation, values, group=self._group, group_peer=self._first + member)
            for operation, by_member in ((dist.irecv, received), (dist.isend, sent))
            for member, values in by_member.items()
            if values.numel()
        ]
        for transfer in dist.batch_isend_irecv(messages) if messages else ():
            transfer.wait()


def _is_repeated(boxes: tuple[Box, ...], period: int) -> bool:
    return boxes == boxes[:period] * (len(boxes) // period)
