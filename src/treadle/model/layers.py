"""The layers that hold parameters."""

import torch
from torch import Tensor, nn

from treadle.model.operations import Operations, per_worker


class Layer(nn.Module):
    def __init__(self, *size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(size))
        self.ops = Operations()

    def table(self) -> Tensor:
        """The weight as a head multiplies with it."""
        return self.weight


class Linear(Layer):
    """Computes in the type of its input, whatever the type of its weight."""

    def __init__(self, inputs: int, outputs: int, *, bias: bool = False) -> None:
        super().__init__(outputs, inputs)
        self.bias = nn.Parameter(torch.empty(outputs)) if bias else None
        self.bias_share = 1.0
        """Less where several ranks' outputs are summed, each with the bias."""

    def multiply(self, x: Tensor) -> Tensor:
        return self.ops.linear(x, self.weight.to(x.dtype))

    def forward(self, x: Tensor) -> Tensor:
        y = self.multiply(x)
        if self.bias is None:
            return y
        return per_worker(torch.add, y, (self.bias * self.bias_share).to(x.dtype))


class RMSNorm(Layer):
    """Computes in fp32."""

    def __init__(self, size: int, eps: float, *, is_zero_centered: bool = False) -> None:
        super().__init__(size)
        self.eps, self.is_zero_centered = eps, is_zero_centered

    def gain(self) -> Tensor:
        return self.weight.float() + 1 if self.is_zero_centered else self.weight.float()

    def forward(self, x: Tensor) -> Tensor:
        return self.ops.norm(x.float(), self.gain(), self.eps)


class Embedding(Layer):
    def forward(self, tokens: Tensor) -> Tensor:
        return self.ops.embed(tokens, self.weight)
