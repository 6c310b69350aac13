"""The decoder's operations on CUDA."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from treadle.model.masks import Mask, block_mask
from treadle.model.operations import Operations


class CudaOperations(Operations):
    def __init__(self, *, flex_attention: bool) -> None:
        self._flex_attention = flex_attention

    def mask(self, documents: Tensor, dtype: torch.dtype, window: int | None) -> Mask:
        if self._flex_attention:
            return block_mask(documents, dtype, window)
        return super().mask(documents, dtype, window)

    def exponentiate(self, logits: Tensor, cap: float | None) -> tuple[Tensor, Tensor, Tensor]:
        if cap is not None or not torch.compiler.is_compiling():
            return super().exponentiate(logits, cap)
        # Writing in place would cost a third loop, and a float constant a kernel in C++.
        tops = logits.amax(dim=1, keepdim=True).float()
        powers = (logits - tops).exp_()
        return powers.to(logits.dtype), tops[:, 0], powers.sum(dim=1)

    @contextmanager
    def uncompiled(self) -> Iterator[None]:
        """Uncompiled, FlexAttention holds every score."""
        before, self._flex_attention = self._flex_attention, False
        try:
            with super().uncompiled():
                yield
        finally:
            self._flex_attention = before


class TritonLossOperations(CudaOperations):
    """Triton is imported only when it is used: a build of PyTorch for CPUs has none."""

    def exponentiate(self, logits: Tensor, cap: float | None) -> tuple[Tensor, Tensor, Tensor]:
        from treadle.kernels.cuda.logits import exponentiate

        return exponentiate(logits, cap)

    def sum_exponentials(self, logits: Tensor, cap: float | None) -> tuple[Tensor, Tensor]:
        from treadle.kernels.cuda.logits import sum_exponentials

        return sum_exponentials(logits, cap)

    def compile_loss(self) -> None:
        """Each pass is one kernel already."""
