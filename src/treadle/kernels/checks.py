"""Seeing, before a run takes a fast path, that it computes what the plain one does."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from treadle.console import note
from treadle.devices.choice import is_out_of_memory


def agrees(
    name: str, fast: Callable[[], Sequence[Tensor]], expected: Sequence[Tensor], tolerance: float
) -> bool:
    """Whether each result of `fast` is off by no more than `tolerance` of the expected one's norm.

    If not, or if it fails, a note says that the run goes on without `name`. Where ranks must take
    the same path, they have to agree on the answer.
    """
    try:
        pairs = zip(fast(), expected, strict=True)
        # A NaN compares as false.
        close = [_norm(found - own) <= tolerance * _norm(own) for found, own in pairs]
        if torch.stack(close).all():
            return True
        problem = "its results differ from the plain path's"
    except Exception as error:  # Compilers and drivers raise types of their own.
        if is_out_of_memory(error):
            raise
        first_line = str(error).strip().partition("\n")[0]
        problem = f"it fails with {type(error).__name__}: {first_line}"
    note(f"This run goes without {name}, since {problem}.")
    return False


def _norm(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x.detach().float())  # type: ignore[no-any-return]
