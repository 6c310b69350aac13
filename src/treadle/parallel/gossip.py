"""Workers with weights of their own, which they average with a peer's.

The weights travel in buckets, one for each block and one for the rest. Under `awc` they are sent
as the step begins and needed only after the backward pass. Under `atc` they are sent after the
update, and each bucket is awaited only when the next forward pass reaches it.

Rounded or sparse weights would be no use. So with smaller messages both ends of a link keep a copy
of the speaker's weights, a message moves that copy towards them, and the workers mix by the
difference of the copies, as in CHOCO-SGD. What a message leaves out thus joins the next one.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from treadle.model.decoder import Decoder
from treadle.model.steps import StepSettings
from treadle.parallel.exchange import Exchange
from treadle.parallel.messages import Coder
from treadle.parallel.slices import ParameterSlice
from treadle.parallel.workers import Workers
from treadle.recipe.workers import Gossip

_Bucket = list[ParameterSlice]
_Mix = Callable[[], None]


class Mixing(Exchange):
    def __init__(
        self, settings: Gossip, model: Decoder, parts: Sequence[ParameterSlice], workers: Workers
    ) -> None:
        super().__init__(settings, model.shape, parts, workers)
        self._settings = settings
        self._buckets: dict[nn.Module, _Bucket] = {}
        blocks = model.blocks
        for part in self._parts:
            owner = model if part.spec.layer is None else blocks[part.spec.layer]
            self._buckets.setdefault(owner, []).append(part)
        self._copies = {
            (part, offset): (
                self._add_state(part, f"told_{offset}"),
                self._add_state(part, f"heard_{offset}"),
            )
            for offset in dict.fromkeys(settings.peer_offsets)
            for part in self._parts
            if not settings.compression.is_exact
        }
        """For each link: what its listener knows of this worker, and this one of its speaker."""
        self._unmixed: dict[nn.Module, _Mix] = {}
        if settings.scheme == "atc" and not workers.are_sharded:
            for module in self._buckets:
                module.register_forward_pre_hook(self._mix)

    def start(self) -> None:
        for (part, _), copies in self._copies.items():
            for copy in copies:
                copy.copy_(part.of_workers)

    def before_forward(self, controls: StepSettings) -> None:
        if self.workers.are_sharded:  # FSDP2 gathers a block before the pass reaches it.
            self.finish_transfers()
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

    def _mix(self, module: nn.Module, _inputs: object = None) -> None:
        if mix := self._unmixed.pop(module, None):
            mix()

    def _send(self, controls: StepSettings) -> None:
        settings = self._settings
        rounds, rest = divmod(controls.step, settings.every)
        if rest or settings.workers == 1:
            return
        offsets = settings.peer_offsets
        offset = offsets[(rounds - 1) % len(offsets)]
        share = controls.consensus / 2 if offset else controls.consensus
        send = self._send_to_peer if offset else self._send_to_all
        if not settings.compression.is_exact:
            send, share = self._send_changes, share * settings.damping
        for module, bucket in self._buckets.items():
            self._unmixed[module] = send(bucket, offset, share)

    def _send_to_all(self, bucket: _Bucket, offset: int, share: float) -> _Mix:
        stacks = [part.of_workers for part in bucket]
        arrival = self.workers.sum(torch.cat([weights.sum(dim=0).flatten() for weights in stacks]))

        def mix() -> None:
            means = _unflatten(arrival() / self.workers.count, stacks)
            for weights, mean in zip(stacks, means, strict=True):
                weights.lerp_(mean, share)

        return mix

    def _send_to_peer(self, bucket: _Bucket, offset: int, share: float) -> _Mix:
        stacks = [part.of_workers for part in bucket]
        arrival = self.workers.pass_on(
            offset,
            lambda slot: torch.cat([weights[slot].flatten() for weights in stacks]),
            lambda: stacks[0].new_empty(sum(weights[0].numel() for weights in stacks)),
        )
        return partial(_mix_with_peers, stacks, arrival, offset, share)

    def _send_changes(self, bucket: _Bucket, offset: int, share: float) -> _Mix:
        coder, workers = Coder(bucket, self._settings.compression), self.workers
        told, heard = zip(*(self._copies[part, offset] for part in bucket), strict=True)
        messages = coder.write(p.of_workers - own for p, own in zip(bucket, told, strict=True))
        if offset:
            passed = workers.pass_on(offset, messages.__getitem__, messages[0].clone)
        else:
            gathered = workers.gather(messages)

        def mix() -> None:
            if offset:
                rolled = messages.roll(offset, dims=0)
                for slot, message in passed().items():
                    rolled[slot] = message
            news = coder.read(rolled) if offset else coder.mean(gathered())
            changes = zip(bucket, told, coder.read(messages), heard, news, strict=True)
            for part, own, own_change, other, other_change in changes:
                part.of_workers.add_(other.add_(other_change) - own.add_(own_change), alpha=share)

        return mix


def _mix_with_peers(
    stacks: list[Tensor], arrival: Callable[[], dict[int, Tensor]], offset: int, share: float
) -> None:
    received = arrival()
    # All tensors are rolled in one copy, which is right for every speaker that is packed here.
    cut = -offset % len(stacks[0])
    rolled = torch.cat([half.flatten() for w in stacks for half in (w[cut:], w[:cut])])
    pieces = rolled.split([weights.numel() for weights in stacks])
    heard = [piece.view_as(weights) for piece, weights in zip(pieces, stacks, strict=True)]
    for slot, flat in received.items():
        torch._foreach_copy_([each[slot] for each in heard], _unflatten(flat, stacks))
    torch._foreach_lerp_(stacks, heard, share)


def _unflatten(flat: Tensor, stacks: list[Tensor]) -> list[Tensor]:
    pieces = flat.split([weights[0].numel() for weights in stacks])
    return [piece.view_as(weights[0]) for piece, weights in zip(pieces, stacks, strict=True)]
