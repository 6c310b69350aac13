"""The layers that hold parameters.

A parameter may have a leading dimension of workers. The input's first dimension then holds
the workers' sequences, one worker after the other.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Multiply = Callable[[Tensor, Tensor], Tensor]


def _per_worker(operation: Callable[[Tensor, Tensor], Tensor], x: Tensor, vector: Tensor) -> Tensor:
    if vector.dim() == 1:
        return operation(x, vector)
    workers, size = vector.shape
    return operation(x.reshape(workers, -1, size), vector[:, None]).view(x.shape)


def linear(x: Tensor, weight: Tensor, matmul: Multiply = torch.matmul) -> Tensor:
    """x @ weight.T, as one batched product where workers are packed."""
    rows = x.reshape(*weight.shape[:-2], -1, x.shape[-1])
    return matmul(rows, weight.mT).view(*x.shape[:-1], -1)


class Layer(nn.Module):
    def __init__(self, *size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(size))

    def table(self) -> Tensor:
        """The weight as a head multiplies with it."""
        return self.weight


class Linear(Layer):
    """Computes in the type of its input, whatever the type of its weight."""

    def __init__(self, inputs: int, outputs: int, *, bias: bool = False) -> None:
        super().__init__(outputs, inputs)
        self.bias = nn.Parameter(torch.empty(outputs)) if bias else None
        self.multiply: Multiply = linear

    def forward(self, x: Tensor) -> Tensor:
        y = self.multiply(x, self.weight.to(x.dtype))
        if self.bias is None:
            return y
        return _per_worker(torch.add, y, self.bias.to(x.dtype))


class RMSNorm(Layer):
    """Returns fp32."""

    def __init__(self, size: int, eps: float) -> None:
        super().__init__(size)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        gain = self.weight.float()
        if gain.dim() == 1:
            return F.rms_norm(x.float(), gain.shape, gain, self.eps)
        return _per_worker(torch.mul, F.rms_norm(x.float(), x.shape[-1:], eps=self.eps), gain)


class Embedding(Layer):
    adds_to_head = False
    """Whether a tied head makes the gradient, so that this need only add the rows that it used."""

    def forward(self, tokens: Tensor) -> Tensor:
        table: Tensor = self.weight
        if self.adds_to_head and (table.dim(), table.dtype) == (2, torch.float32):
            return F.embedding(tokens, table, sparse=True)
        if table.dim() == 3:
            workers, vocab_size, _ = table.shape
            offsets = torch.arange(workers, device=tokens.device)[:, None] * vocab_size
            tokens = (tokens.reshape(workers, -1) + offsets).view(tokens.shape)
        return F.embedding(tokens, table.flatten(0, -2))
