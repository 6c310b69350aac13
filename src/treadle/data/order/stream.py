"""The endless stream of rows that a run trains on: a function of the seed and the row's number."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from treadle.data.order.mixing import Phase, whole_weights
from treadle.data.order.shuffle import derive_key, window_extents
from treadle.data.order.source_order import Place, SourceOrder
from treadle.data.rows import Row, Source
from treadle.data.tokens.token_source import TokenSource
from treadle.errors import InputError
from treadle.files import NewerFormatError

ORDER_VERSION = 1
"""Raise it with any change to which row has which number, and keep the old order readable."""


class Stream:
    """Reading has no state, and is safe from any thread.

    With the `state()` of an earlier stream, the rows before `at_row` are that stream's, and so
    is the seed. From `at_row` on `weights` and `seq_len` apply, as after `change`.

    A source's shuffle window narrows with the number of sources that have had a weight when it
    first gets one, so that later changes leave earlier rows alone. `window` fixes it instead.
    """

    def __init__(
        self,
        sources: Mapping[str, Source],
        weights: Mapping[str, float],
        seed: int,
        state: Mapping[str, Any] | None = None,
        at_row: int = 0,
        *,
        seq_len: int | None = None,
        window: int | None = None,
    ) -> None:
        if state and state["order_version"] > ORDER_VERSION:
            raise NewerFormatError(
                f"This run reads its data in order version {state['order_version']}, and this "
                f"treadle knows up to {ORDER_VERSION}. Upgrade treadle."
            )
        self._sources, self._window = sources, window
        self._seed: int = state["seed"] if state else seed
        self._layouts: dict[str, dict[str, int]] = {}
        self._orders: dict[str, SourceOrder] = {}
        self._phases: list[Phase] = []
        self._lengths: list[int | None] = []
        self._text = cache(self._text_in_rows)
        for stored in state["phases"] if state else ():
            if state and stored["start"] < at_row:
                self._enter(stored["weights"], state["layouts"])
                self._add_phase(stored["start"], stored["weights"], stored.get("seq_len"))
        self.change(at_row if self._phases else 0, weights, seq_len)

    @classmethod
    def as_stored(cls, sources: Mapping[str, Source], state: Mapping[str, Any]) -> "Stream":
        """With all the changes that `state` holds, and no other."""
        last, never = state["phases"][-1], 2**62
        return cls(sources, last["weights"], 0, state, never, seq_len=last.get("seq_len"))

    def change(self, at_row: int, weights: Mapping[str, float], seq_len: int | None = None) -> None:
        """Give the rows from `at_row` on other weights, or another length than the sources' own.

        Each source goes on with what it has not yet given. Call it before reading, in order.
        """
        whole = whole_weights(weights)
        if not self._phases or (self._phases[-1].weights, self._lengths[-1]) != (whole, seq_len):
            self._enter(whole, {})
            self._add_phase(at_row, whole, seq_len)

    def rows(self, numbers: Iterable[int]) -> list[Row]:
        return list(map(self._row, numbers))

    def locate(self, number: int) -> tuple[str, int, int]:
        """A row's source, that source's epoch (from 0), and the row's index in the source."""
        name, place = self._place(number)
        return name, place.epoch, place.index

    def delivered(self, row_count: int) -> dict[str, int]:
        """How many of the first `row_count` rows came from each of the present sources."""
        drawn = self._phase(row_count).drawn(row_count)
        return {name: drawn[name] for name in self._sources}

    def shares(self, row_count: int, seq_len: int) -> dict[str, float]:
        """Each source's part of those rows, counted by length. `seq_len` is the sources' own."""
        amounts, total = dict.fromkeys(self._sources, 0), 0
        ends = [*(phase.start for phase in self._phases[1:]), row_count]
        for phase, end, length in zip(self._phases, ends, self._lengths, strict=True):
            if phase.start < (end := min(end, row_count)):
                drawn = phase.drawn(end) - phase.drawn_before
                total += (end - phase.start) * (length or seq_len)
                for name in amounts:
                    amounts[name] += drawn[name] * (length or seq_len)
        return {name: amount / total for name, amount in amounts.items()}

    def epochs(self, row_count: int) -> dict[str, float]:
        """How often those rows have gone through each source."""
        drawn = self.delivered(row_count).items()
        return {name: self._orders[name].epochs(draws) if draws else 0.0 for name, draws in drawn}

    def patched_rows(self, row_count: int) -> dict[str, int]:
        """How many of those rows are joined from the shorter ones that an earlier stage left."""
        drawn = self.delivered(row_count).items()
        return {name: self._orders[name].patched_rows(draws) for name, draws in drawn if draws}

    def state(self) -> dict[str, Any]:
        """What a checkpoint keeps, as JSON. Reading does not change it."""
        return {
            "order_version": ORDER_VERSION,
            "seed": self._seed,
            "layouts": self._layouts,
            "phases": [
                {"start": phase.start, "weights": phase.weights, "seq_len": length}
                for phase, length in zip(self._phases, self._lengths, strict=True)
            ],
        }

    def _row(self, number: int) -> Row:
        name, place = self._place(number)
        if name not in self._sources:
            raise InputError(f"Row {number} came from '{name}', which is no longer a source.")
        if place.seq_len is None:
            return self._sources[name].row(place.index)
        if place.spans is None:
            return self._text(name, place.seq_len).row(place.index)
        return self._text(name, place.read_as).joined(place.spans, place.seq_len)

    def _text_in_rows(self, name: str, seq_len: int) -> TokenSource:
        source = self._sources[name]
        assert isinstance(source, TokenSource)
        return source.cut(seq_len, self._layouts[name]["window"])

    def _place(self, number: int) -> tuple[str, Place]:
        name, draw = self._phase(number).draw(number)
        return name, self._orders[name].locate(draw)

    def _phase(self, number: int) -> Phase:
        return self._phases[bisect_right(self._phases, number, key=lambda phase: phase.start) - 1]

    def _enter(self, names: Iterable[str], stored: Mapping[str, Mapping[str, int]]) -> None:
        """Lay out the sources that have a weight for the first time."""
        new = [name for name in names if name not in self._layouts]
        window = self._window or window_extents(len(self._layouts) + len(new))
        for name in new:
            layout = {"window": window, **stored.get(name, {})}
            if (source := self._sources.get(name)) is not None:
                # A source that is costly to read at random says how many of its rows lie together.
                layout |= {"rows": len(source), "extent_rows": getattr(source, "extent_rows", 1)}
            if isinstance(source, TokenSource):
                layout |= {"seq_len": source.seq_len, "positions": source.token_count - 1}
            self._layouts[name] = layout
            self._orders[name] = SourceOrder(layout, derive_key(self._seed, name))

    def _add_phase(self, start: int, weights: dict[str, int], seq_len: int | None) -> None:
        drawn = self._phases[-1].drawn(start) if self._phases else Counter[str]()
        for name in weights:  # A source that pauses is cut anew only when it is read again.
            self._orders[name].recut(drawn[name], seq_len)
        self._phases.append(Phase(start, weights, drawn, self._seed))
        self._lengths.append(seq_len)
