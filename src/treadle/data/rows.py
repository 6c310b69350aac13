"""What a source delivers, and what the model is fed."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

IGNORED = -100
"""The target at a position that takes no part in the loss."""

Ids = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class Row:
    """One sequence or example, of at most `seq_len` tokens."""

    tokens: Ids
    targets: Ids
    """The token that follows each one, or IGNORED."""
    starts: Ids | None = None
    """Where documents begin after the first; attention does not cross these positions."""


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
