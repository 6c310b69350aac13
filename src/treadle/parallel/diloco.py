"""DiLoCo: workers train alone, and their mean progress is the gradient of an outer step.

The layers form fragments, which take turns. On its turn, with the outer weights w, worker i's
weights x, and a rate and momentum of the outer step:

    e = error_decay * e + (w - x);  s = compress(e);  e = e - s;  s is sent

and `overlap` steps later, with d = outer_lr * the mean of all workers' s:

    u = outer_momentum * u + d;  w = w - outer_momentum * u - d
    x = keep_local * x + (1 - keep_local) * w

Nothing reads w in between. So a checkpoint takes the outer step early, and holds no message.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from treadle.architecture.shape import Shape
from treadle.model.steps import StepSettings
from treadle.parallel.exchange import Exchange
from treadle.parallel.messages import Coder
from treadle.parallel.slices import ParameterSlice
from treadle.parallel.traffic import fragment_of, is_compressed
from treadle.parallel.workers import Workers
from treadle.recipe.workers import Diloco

OUTER, OUTER_MOMENTUM, UNSENT = "outer", "outer_momentum", "unsent"
"""The roles of w, u and e."""

_Means = Callable[[], Iterable[Tensor]]
"""Waits for the messages, and gives their mean for each part."""


class OuterSteps(Exchange):
    def __init__(
        self, settings: Diloco, shape: Shape, parts: Sequence[ParameterSlice], workers: Workers
    ) -> None:
        super().__init__(settings, shape, parts, workers)
        assert not settings.open_defaults(), "the recipe is not resolved"
        self._settings = settings
        self._fragments: list[list[ParameterSlice]] = [[] for _ in range(settings.fragments)]
        self._unsent: dict[ParameterSlice, Tensor] = {}
        for part in self._parts:
            self._fragments[fragment_of(part.spec, shape, settings.fragments)].append(part)
            for role in (OUTER, OUTER_MOMENTUM) if settings.outer_momentum else (OUTER,):
                part.shared[role] = torch.zeros_like(part.weight)
            if is_compressed(part.spec, settings.compression):
                self._unsent[part] = self._add_state(part, UNSENT)
        self._under_way: tuple[list[ParameterSlice], _Means] | None = None

    def start(self) -> None:
        for part in self._parts:
            part.shared[OUTER].copy_(part.weight)

    def after_update(self, controls: StepSettings) -> None:
        settings = self._settings
        if parts := self._sent_at(controls.step):
            send = self._send_exactly if settings.compression.is_exact else self._send_compressed
            self._under_way = parts, send(parts)
        if parts := self._sent_at(controls.step - settings.overlap):
            self.finish_transfers()
            for part in parts:
                if settings.keep_local:
                    part.of_workers.lerp_(part.shared[OUTER], 1 - settings.keep_local)
                else:
                    part.of_workers.copy_(part.shared[OUTER])

    def finish_transfers(self) -> None:
        if self._under_way is None:
            return
        (parts, means), self._under_way = self._under_way, None
        rate, momentum = self._settings.outer_lr, self._settings.outer_momentum
        assert rate is not None
        for part, mean in zip(parts, means(), strict=True):
            step = mean.mul_(rate)
            if momentum:
                step.add_(part.shared[OUTER_MOMENTUM].mul_(momentum).add_(step), alpha=momentum)
            part.shared[OUTER].sub_(step)

    def _sent_at(self, step: int) -> list[ParameterSlice]:
        turns, rest = divmod(step, self._settings.turn)
        return [] if rest or turns < 1 else self._fragments[(turns - 1) % len(self._fragments)]

    def _send_exactly(self, parts: list[ParameterSlice]) -> _Means:
        sums = torch.cat([_progress(part).sum(dim=0).flatten() for part in parts])
        arrival = self.workers.sum(sums)

        def means() -> Iterable[Tensor]:
            pieces = arrival().div_(self.workers.count).split([p.weight.numel() for p in parts])
            return (piece.view_as(part.weight) for piece, part in zip(pieces, parts, strict=True))

        return means

    def _send_compressed(self, parts: list[ParameterSlice]) -> _Means:
        coder = Coder(parts, self._settings.compression)
        messages = coder.write(map(self._with_unsent, parts))
        arrival = self.workers.gather(messages)
        for part, sent in zip(parts, coder.read(messages), strict=True):
            if part in self._unsent:
                self._unsent[part].sub_(sent)
        return lambda: coder.mean(arrival())

    def _with_unsent(self, part: ParameterSlice) -> Tensor:
        if part not in self._unsent:
            return _progress(part)
        assert self._settings.error_decay is not None
        return self._unsent[part].mul_(self._settings.error_decay).add_(_progress(part))

    def _are_alike(self) -> bool:
        differences = [_progress(part).any() for part in self._parts]
        return not self.workers.world.any(bool(differences and torch.stack(differences).any()))


def _progress(part: ParameterSlice) -> Tensor:
    """For each of this rank's workers, with the sign of a gradient."""
    return part.shared[OUTER] - part.of_workers
