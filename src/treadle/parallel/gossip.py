"""Workers with weights of their own, which they average with a peer's at each step.

A process packs its workers into the leading dimension of each parameter. The weights travel in
buckets, one for each block and one for the rest. Under `awc` they are sent as the step begins
and needed only after the backward pass. Under `atc` they are sent after the update, and each
bucket is awaited only when the next forward pass reaches it.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from treadle.model.decoder import Decoder
from treadle.model.steps import StepAction, StepSettings
from treadle.parallel.slices import ParameterSlice
from treadle.parallel.world import World
from treadle.recipe.features import Gossip


def peer_offset(topology: str, workers: int, step: int) -> int:
    """In a one-peer topology, worker i hears from worker i - offset. The first step is 1."""
    if topology == "one_peer_ring":
        return 1 if step % 2 else -1
    return 1 << ((step - 1) % math.ceil(math.log2(workers)))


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


class Exchange(StepAction):
    def __init__(self, model: Decoder, settings: Gossip, workers: range, world: World) -> None:
        self._model, self._settings, self._workers, self._world = model, settings, workers, world
        outside_blocks = [
            p for name, p in model.named_parameters() if model.table[name].layer is None
        ]
        self._buckets: dict[nn.Module, list[Tensor]] = {model: [p.data for p in outside_blocks]}
        for block in model.blocks:
            self._buckets[block] = [parameter.data for parameter in block.parameters()]
        self._unmixed: dict[nn.Module, Callable[[], None]] = {}
        if settings.scheme == "atc":
            for module in self._buckets:
                module.register_forward_pre_hook(self._mix)

    def before_forward(self, controls: StepSettings) -> None:
        if self._settings.scheme == "awc":
            self._send(controls)

    def before_update(self, controls: StepSettings) -> None:
        self.finish_transfers()

    def after_update(self, controls: StepSettings) -> None:
        if self._settings.scheme == "atc":
            self._send(controls)

    def finish_transfers(self) -> None:
        for module in self._buckets:
            self._mix(module)

    def metrics(self, step: int) -> dict[str, float]:
        """What each worker has sent so far, counted as if it had a machine to itself."""
        count = self._settings.workers
        copies = 2 * (count - 1) / count if self._settings.topology == "complete" else count > 1
        return {"bytes_sent": round(step * copies * 4 * self._model.shape.parameters)}

    def average_into(self, target: Decoder) -> float:
        """Give `target` the mean weights, and return the workers' RMS distance from them."""
        self.finish_transfers()
        squares = torch.zeros((), device=self._world.device)
        for packed, mean in zip(self._model.parameters(), target.parameters(), strict=True):
            torch.sum(packed.data, dim=0, out=mean.data)
            if self._world.size > 1:
                dist.all_reduce(mean.data)
            mean.data.div_(self._settings.workers)
            squares += (packed.data - mean.data).square_().sum()
        return math.sqrt(sum(self._world.gather(squares.item())) / self._settings.workers)

    def _mix(self, module: nn.Module, _inputs: object = None) -> None:
        if mix := self._unmixed.pop(module, None):
            mix()

    def _send(self, controls: StepSettings) -> None:
        if self._settings.workers == 1:
            return
        send = self._send_to_all if self._settings.topology == "complete" else self._send_to_peer
        for module, bucket in self._buckets.items():
            self._unmixed[module] = send(bucket, controls)

    def _send_to_all(self, bucket: list[Tensor], controls: StepSettings) -> Callable[[], None]:
        total = torch.cat([weights.sum(dim=0).flatten() for weights in bucket])
        transfer = dist.all_reduce(total, async_op=True) if self._world.size > 1 else None

        def mix() -> None:
            if transfer is not None:
                transfer.wait()
            means = _unflatten(total / self._settings.workers, bucket)
            for weights, mean in zip(bucket, means, strict=True):
                weights.lerp_(mean, controls.consensus)

        return mix

    def _send_to_peer(self, bucket: list[Tensor], controls: StepSettings) -> Callable[[], None]:
        count, mine = self._settings.workers, self._workers
        offset = peer_offset(self._settings.topology, count, controls.step)
        messages, received = [], {}
        for listener in range(count):  # The same order on both ends of every link.
            speaker = (listener - offset) % count
            if speaker in mine and listener not in mine:
                flat = torch.cat([weights[speaker - mine.start].flatten() for weights in bucket])
                messages.append(dist.P2POp(dist.isend, flat, listener // len(mine)))
            elif listener in mine and speaker not in mine:
                flat = bucket[0].new_empty(sum(weights[0].numel() for weights in bucket))
                messages.append(dist.P2POp(dist.irecv, flat, speaker // len(mine)))
                received[listener - mine.start] = _unflatten(flat, bucket)
        transfers = dist.batch_isend_irecv(messages) if messages else []
        return partial(_mix_with_peers, bucket, transfers, received, offset, controls.consensus / 2)


def _mix_with_peers(
    bucket: list[Tensor],
    transfers: list[dist.Work],
    received: dict[int, list[Tensor]],
    offset: int,
    share: float,
) -> None:
    for transfer in transfers:
        transfer.wait()
    # All tensors are rolled in one copy, which is right for every speaker that is packed here.
    cut = -offset % len(bucket[0])
    rolled = torch.cat([half.flatten() for w in bucket for half in (w[cut:], w[:cut])])
    pieces = rolled.split([weights.numel() for weights in bucket])
    heard = [piece.view_as(weights) for piece, weights in zip(pieces, bucket, strict=True)]
    for slot, tensors in received.items():
        torch._foreach_copy_([each[slot] for each in heard], tensors)
    torch._foreach_lerp_(bucket, heard, share)


def _unflatten(flat: Tensor, bucket: list[Tensor]) -> list[Tensor]:
    pieces = flat.split([weights[0].numel() for weights in bucket])
    return [piece.view_as(weights[0]) for piece, weights in zip(pieces, bucket, strict=True)]
