"""The part of a parameter that one rank holds for one worker.

Optimizers, quantizers and checkpoints work on parts, and so need not know the layout.
"""

from dataclasses import dataclass, field

from torch import Tensor, nn

from treadle.architecture.parameters import ParameterSpec
from treadle.errors import InputError
from treadle.model.weights import WEIGHTS, Region

LATENT = "latent"
"""The role of the float values behind quantized weights."""


@dataclass(eq=False)
class ParameterSlice:
    spec: ParameterSpec
    parameter: nn.Parameter
    starts: tuple[int, ...]
    copies: int = 1
    """How many ranks hold these same values."""
    copy: int = 0
    """This rank's number among them."""
    worker: int = 0
    slot: int | None = None
    """The worker's place in the parameter's leading dimension, where workers are packed."""
    state: dict[str, Tensor] = field(default_factory=dict)
    """What a checkpoint holds besides the weights, by role: scalars, or tensors like `weight`."""
    shared: dict[str, Tensor] = field(default_factory=dict)
    """Such tensors that are alike for all workers. Only a rank's first worker has them."""

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def size(self) -> tuple[int, ...]:
        """Of the whole tensor."""
        return self.spec.size

    @property
    def is_first_copy(self) -> bool:
        return self.copy == 0

    @property
    def weight(self) -> Tensor:
        """What the model computes with."""
        return self._local(self.parameter)

    @property
    def of_workers(self) -> Tensor:
        """`weight` for each of this rank's workers."""
        return self.weight[None] if self.slot is None else self.parameter.detach()

    @property
    def master(self) -> Tensor:
        """What the optimizer updates."""
        return self.state.get(LATENT, self.weight)

    @property
    def grad(self) -> Tensor:
        if self.parameter.grad is None:
            raise InputError(
                f"{self.name} has no gradient. A plug-in must use every parameter in every step, "
                "if only times 0, or drop it from its block's `table`."
            )
        return self._local(self.parameter.grad)

    @property
    def region(self) -> Region:
        extents = zip(self.starts, self.weight.shape, strict=True)
        return tuple(slice(start, start + length) for start, length in extents)

    def tensors(self) -> dict[str, Tensor]:
        return {WEIGHTS: self.weight, **self.state}

    def _local(self, tensor: Tensor) -> Tensor:
        # Looked up each time, because FSDP2 replaces a shard when it pads or pins it.
        local: Tensor = getattr(tensor, "_local_tensor", tensor).detach()
        return local if self.slot is None else local[self.slot]
