"""Independent workers: packed into one process's model, or each sharded over several ranks.

A process packs its workers into the leading dimension of each parameter. A sharded worker's
ranks talk only to those of other workers that hold the same slices.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from treadle.model.decoder import Decoder
from treadle.parallel.slices import ParameterSlice
from treadle.parallel.world import World

Arrival = Callable[[], Tensor]
"""Waits for a transfer, and returns what it brought."""


def pack_workers(model: Decoder, count: int) -> None:
    """Give each parameter of a model on the meta device a leading dimension."""
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(torch.empty(count, *parameter.shape)))


def locate_packed_parts(model: Decoder, workers: range) -> list[ParameterSlice]:
    return [
        ParameterSlice(model.table[name], p, (0,) * (p.dim() - 1), worker=worker, slot=slot)
        for slot, worker in enumerate(workers)
        for name, p in model.named_parameters()
    ]


@dataclass(frozen=True)
class Workers:
    """Those of this rank, and its transfers to the others. Starting one never waits."""

    count: int
    world: World

    @property
    def mine(self) -> range:
        inside = self.world.of_worker.size
        packed, place = self.count * inside // self.world.size, self.world.rank // inside
        return range(place * packed, (place + 1) * packed)

    @property
    def are_sharded(self) -> bool:
        return self.world.of_worker.size > 1

    def sum(self, own: Tensor) -> Arrival:
        """Add to the sum over this rank's workers those of the others, in place."""
        group = self.world.across
        transfer = None if group is None else dist.all_reduce(own, group=group, async_op=True)
        return _after(transfer, own)

    def gather(self, messages: Tensor) -> Arrival:
        """From a row for each of this rank's workers to a row for each of all."""
        if (group := self.world.across) is None:
            return lambda: messages
        heard = messages.new_empty(self.count, messages.shape[1])
        places = list(heard.chunk(group.size()))
        return _after(dist.all_gather(places, messages, group=group, async_op=True), heard)

    def pass_on(
        self, offset: int, message_of: Callable[[int], Tensor], room: Callable[[], Tensor]
    ) -> Callable[[], dict[int, Tensor]]:
        """Have worker i hear from worker i - offset, where they are on different ranks.

        Messages are asked for, and arrive, by their worker's place among this rank's.
        """
        mine, group = self.mine, self.world.across
        messages, received = [], {}
        for listener in range(self.count):  # The same order on both ends of every link.
            speaker = (listener - offset) % self.count
            if speaker in mine and listener not in mine:
                sent, peer = message_of(speaker - mine.start), listener // len(mine)
                messages.append(dist.P2POp(dist.isend, sent, group=group, group_peer=peer))
            elif listener in mine and speaker not in mine:
                heard, peer = room(), speaker // len(mine)
                messages.append(dist.P2POp(dist.irecv, heard, group=group, group_peer=peer))
                received[listener - mine.start] = heard
        transfers = dist.batch_isend_irecv(messages) if messages else []

        def arrive() -> dict[int, Tensor]:
            for transfer in transfers:
                transfer.wait()
            return received

        return arrive


def _after(transfer: dist.Work | None, result: Tensor) -> Arrival:
    def arrive() -> Tensor:
        if transfer is not None:
            transfer.wait()
        return result

    return arrive
