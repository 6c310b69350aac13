"""Batches of similar length, which shrink when memory runs out."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from treadle.console import note, warn
from treadle.devices.choice import is_out_of_memory
from treadle.errors import TreadleError
from treadle.inference.generation import Completion

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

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
            self._tell(len(outcomes), len(items))
        return [outcomes[number] for number in range(len(items))]

    def collect(
        self, completions: Iterable[Completion], total: int, longest: int
    ) -> list[list[int]]:
        """Their tokens, in the order of the requests. Generation shrinks its own batches."""
        written: dict[int, list[int]] = {}
        try:
            for each in completions:
                written[each.number] = each.tokens
                self._tell(len(written), total)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            self._shrink(1, longest)
        return [written[number] for number in range(total)]

    def _tell(self, done: int, total: int) -> None:
        if time.monotonic() - self._noted > PROGRESS_SECONDS:
            note(f"{self.activity}: {done}/{total}")
            self._noted = time.monotonic()

    def _shrink(self, size: int, longest: int) -> None:
        if size == 1:
            raise TreadleError(
                f"Memory ran out on a single sequence of {longest} tokens. Use --precision bf16, "
                "fewer shots, a shorter --seq-len, or a larger device."
            )
        self.tokens = size // 2 * longest
        warn(f"memory ran out, so batches shrink to {self.tokens} tokens.")
