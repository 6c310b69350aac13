"""Batches of similar length, which shrink when memory runs out."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from treadle.console import note, warn
from treadle.devices.choice import is_out_of_memory
from treadle.errors import TreadleError

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

BATCH_TOKENS = {"cpu": 2048, "mps": 8192, "cuda": 32768}
PROGRESS_SECONDS = 20.0


class Batcher:
    """Keeps a batch within `tokens`, padding included, and remembers when it had to shrink."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens
        self.activity = "scoring"
        self._noted = time.monotonic()

    def map(
        self,
        work: Callable[[list[Item]], Sequence[Outcome]],
        items: Sequence[Item],
        length: Callable[[Item], int],
    ) -> list[Outcome]:
        """Each item's outcome, in the order given. The longest go first, to fail early."""
        lengths = [length(item) for item in items]
        order = sorted(range(len(items)), key=lambda number: -lengths[number])
        outcomes: dict[int, Outcome] = {}
        while (done := len(outcomes)) < len(items):
            longest = lengths[order[done]]
            batch = order[done : done + max(1, self.tokens // longest)]
            try:
                outcomes.update(zip(batch, work([items[number] for number in batch]), strict=True))
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                self._shrink(len(batch), longest)
            if time.monotonic() - self._noted > PROGRESS_SECONDS:
                note(f"{self.activity}: {len(outcomes)}/{len(items)}")
                self._noted = time.monotonic()
        return [outcomes[number] for number in range(len(items))]

    def _shrink(self, size: int, longest: int) -> None:
        if size == 1:
            raise TreadleError(
                f"Memory ran out on a single sequence of {longest} tokens. Use --precision bf16, "
                "fewer shots, a shorter --seq-len, or a larger device."
            )
        self.tokens = size // 2 * longest
        warn(f"memory ran out, so batches shrink to {self.tokens} tokens.")
