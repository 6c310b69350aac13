"""The one way in which values reach a model's parameters."""

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor

WEIGHTS = "weights"
"""In a checkpoint, the role of what the model computes with."""
AVERAGE = "average"
"""The role of their average over steps, which is the model of a run that keeps one."""
Region = tuple[slice, ...]
"""A box within a tensor: one slice, with a start and a stop, for each leading dimension."""


class Weights(Protocol):
    """Tensors under the names of `Shape.tensors()`, with RoPE pairing halves."""

    def read(self, name: str, region: Region = ()) -> "Tensor":
        """A part of one tensor, by default all of it, on the CPU and in its stored type."""
