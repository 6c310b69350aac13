"""The endless stream of rows that a run trains on: a function of the seed and the row's number."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from typing import Any

from treadle.data.order.mixing import Phase, whole_weights
from treadle.data.order.shuffle import Shuffle, derive_key, window_extents
from treadle.data.rows import Row, Source
from treadle.errors import InputError
from treadle.files import NewerFormatError

ORDER_VERSION = 1
"""Raise it with any change to which row has which number, and keep the old order readable."""


class Stream:
    """Reading has no state, and is safe from any thread.

    With the `state()` of an earlier stream, the rows before `at_row` are that stream's, and so
    is the seed. From `at_row` on `weights` apply, and each source goes on from its own count.
    """

    def __init__(
        self,
        sources: Mapping[str, Source],
        weights: Mapping[str, float],
        seed: int,
        state: Mapping[str, Any] | None = None,
        at_row: int = 0,
    ) -> None:
        if state and state["order_version"] > ORDER_VERSION:
            raise NewerFormatError(
                f"This run reads its data in order version {state['order_version']}, and this "
                f"treadle knows up to {ORDER_VERSION}. Upgrade treadle."
            )
        self._sources = sources
        self._seed: int = state["seed"] if state else seed
        self._layouts: dict[str, dict[str, int]] = dict(state["layouts"] if state else {})
        for name, source in sources.items():
            window = self._layouts.get(name, {}).get("window", window_extents(len(sources)))
            # A source that is costly to read at random says how many of its rows lie together.
            extent_rows = getattr(source, "extent_rows", 1)
            self._layouts[name] = {
                "rows": len(source),
                "extent_rows": extent_rows,
                "window": window,
            }
        self._shuffles = {
            name: Shuffle(**layout, key=derive_key(self._seed, name))
            for name, layout in self._layouts.items()
        }
        self._phases: list[Phase] = []
        for stored in state["phases"] if state else ():
            if stored["start"] < at_row:
                self._add_phase(stored["start"], stored["weights"])
        current = whole_weights(weights)
        if not self._phases or self._phases[-1].weights != current:
            self._add_phase(at_row if self._phases else 0, current)

    def rows(self, numbers: Iterable[int]) -> list[Row]:
        rows = []
        for number in numbers:
            name, _, index = self.locate(number)
            if name not in self._sources:
                raise InputError(f"Row {number} came from '{name}', which is no longer a source.")
            rows.append(self._sources[name].row(index))
        return rows

    def locate(self, number: int) -> tuple[str, int, int]:
        """A row's source, that source's epoch (from 0), and the row's index in the source."""
        name, draw = self._phase(number).draw(number)
        return name, *self._shuffles[name].locate(draw)

    def delivered(self, row_count: int) -> dict[str, int]:
        """How many of the first `row_count` rows came from each of the present sources."""
        drawn = self._phase(row_count).drawn(row_count)
        return {name: drawn[name] for name in self._sources}

    def state(self) -> dict[str, Any]:
        """What a checkpoint keeps, as JSON. It changes only when the weights do."""
        return {
            "order_version": ORDER_VERSION,
            "seed": self._seed,
            "layouts": self._layouts,
            "phases": [{"start": phase.start, "weights": phase.weights} for phase in self._phases],
        }

    def _phase(self, number: int) -> Phase:
        return self._phases[bisect_right(self._phases, number, key=lambda phase: phase.start) - 1]

    def _add_phase(self, start: int, weights: dict[str, int]) -> None:
        drawn = self._phases[-1].drawn(start) if self._phases else {}
        self._phases.append(Phase(start, weights, drawn, self._seed))
