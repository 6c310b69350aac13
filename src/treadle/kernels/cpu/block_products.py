"""The matrix products of a fused block. Weights that share an input count as stacked."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from treadle.kernels.cpu import rows
from treadle.kernels.cpu.calls import queued
from treadle.kernels.cpu.matmul import add_product, own_matmul, unrounded_matmul

Multiply = Callable[[Tensor, Tensor], Tensor]


def heights(weights: Sequence[Tensor]) -> list[int]:
    return [weight.shape[-2] for weight in weights]


@dataclass(frozen=True)
class Products:
    dtype: torch.dtype
    matmul: Multiply
    weight_gradient_matmul: Multiply

    def queue(self) -> AbstractContextManager[None]:
        """A library's products read their operands at once, so nothing may be put off."""
        return nullcontext()

    def project(self, x: Tensor, *weights: Tensor) -> Tensor:
        return self.matmul(x, self._joined(weights).mT)

    def project_back(self, grad: Tensor, *weights: Tensor) -> Tensor:
        return self.matmul(grad, self._joined(weights))

    def add_projection(self, residual: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        return rows.add_to_residual(residual, self.project(x, weight))

    def _joined(self, weights: Sequence[Tensor]) -> Tensor:
        """Copied once at most."""
        first, sizes = weights[0], heights(weights)
        if len(weights) == 1:
            return first.to(self.dtype)
        whole = first.new_empty(*first.shape[:-2], sum(sizes), first.shape[-1], dtype=self.dtype)
        for part, weight in zip(whole.split(sizes, dim=-2), weights, strict=True):
            part.copy_(weight)
        return whole


@dataclass(frozen=True)
class OwnProducts(Products):
    """matmul.cpp reads and writes parts of a tensor in place, and casts and adds on the way."""

    matmul: Multiply = own_matmul
    weight_gradient_matmul: Multiply = unrounded_matmul

    def queue(self) -> AbstractContextManager[None]:
        return queued()

    def project(self, x: Tensor, *weights: Tensor) -> Tensor:
        sizes = heights(weights)
        y = x.new_empty(*x.shape[:-1], sum(sizes))
        for part, weight in zip(y.split(sizes, dim=-1), weights, strict=True):
            own_matmul(x, self._readable(weight).mT, out=part)
        return y

    def project_back(self, grad: Tensor, *weights: Tensor) -> Tensor:
        parts = grad.split(heights(weights), dim=-1)
        *earlier, last = zip(parts, map(self._readable, weights), strict=True)
        if not earlier:
            return own_matmul(*last)
        total = unrounded_matmul(*earlier[0])
        for pair in earlier[1:]:
            add_product(total, *pair)
        # The last product rounds the sum as it writes, which saves a pass.
        return own_matmul(*last, total, total if self.dtype == torch.float32 else None)

    def add_projection(self, residual: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        total, size = torch.empty_like(residual), (*x.shape[:-1], residual.shape[-1])
        own_matmul(x, self._readable(weight).mT, residual.view(size), total.view(size))
        return total

    def _readable(self, weight: Tensor) -> Tensor:
        return weight if weight.dtype == torch.float32 else weight.to(self.dtype)
