"""An objective's metrics, summed on the device until someone asks for them."""

from collections import Counter, defaultdict

import torch
from torch import Tensor

from treadle.parallel.world import World


class Means:
    def __init__(self) -> None:
        self._sums: dict[str, list[Tensor]] = defaultdict(list)
        self._counts: Counter[str] = Counter()

    def add(self, name: str, values: Tensor) -> None:
        self._sums[name].append(values.detach().float().sum())
        self._counts[name] += values.numel()

    def over_ranks(self, world: World) -> dict[str, float]:
        """The mean of each name's values. Every rank must ask, and waits for its device."""
        if not world.any(bool(self._sums)):
            return {}
        mine = {name: torch.stack(sums).cpu().double().sum() for name, sums in self._sums.items()}
        totals: dict[str, float] = defaultdict(float)
        counts: Counter[str] = Counter()
        for sums, of_rank in world.gather(({n: s.item() for n, s in mine.items()}, self._counts)):
            counts.update(of_rank)
            for name, total in sums.items():
                totals[name] += total
        return {name: total / counts[name] for name, total in totals.items() if counts[name]}
