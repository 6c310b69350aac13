"""What a source delivers, and what the model is fed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

IGNORED = -100
"""The target at a position that takes no part in the loss."""

Ids = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class Task:
    """What rewards may know of a prompt that the model answers itself."""

    references: Sequence[str]
    """Its right answers, if it has any."""
    columns: Mapping[str, Any]
    """The rest of its row."""


@dataclass(frozen=True, slots=True)
class Row:
    """One sequence or example, of at most `seq_len` tokens."""

    tokens: Ids
    targets: Ids
    """The token that follows each one, or IGNORED."""
    starts: Ids | None = None
    """Where documents begin after the first; attention does not cross these positions."""
    arrays: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """Further values for each position, which an objective reads."""
    partners: tuple["Row", ...] = ()
    """Rows that share its micro-batch, such as a rejected answer. The stream counts only this."""
    task: Task | None = None
    """Set if the row is a prompt, which has no targets."""

    @property
    def group(self) -> tuple["Row", ...]:
        return self, *self.partners


class Source(Protocol):
    """Rows by number. Reading has no state, and is safe from any thread."""

    @property
    def fingerprint(self) -> str:
        """Changes when the rows do, and not when the files are moved or copied."""

    def __len__(self) -> int: ...

    def row(self, index: int) -> Row: ...


@dataclass(frozen=True, slots=True)
class Batch:
    """Rows laid out for one forward pass, as [sequences, length] arrays."""

    tokens: Ids
    targets: Ids
    documents: Ids | None
    """Numbers that rise along each sequence; a token sees only those with its own number.
    None where plain causal attention gives the same result."""
    rows: Sequence[Row] = ()
    """In the order in which they lie."""
    groups: Sequence[Sequence[int]] = ()
    """Where rows have partners: for each group, its members' places in `rows`."""
