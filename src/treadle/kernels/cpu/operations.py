"""The decoder's operations on a CPU."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.kernels.cpu import rows
from treadle.kernels.cpu.block_products import OwnProducts, Products
from treadle.kernels.cpu.blocked_attention import blocked_attend, first_keys_mask
from treadle.kernels.cpu.fused_block import fused_forward, fused_norm, is_fusable, makeup
from treadle.kernels.cpu.linears import Library, library_linear, own_grouped_linear
from treadle.kernels.cpu.matmul import add_product, own_matmul
from treadle.kernels.cpu.onednn import onednn_matmul
from treadle.model.attention import Softmax
from treadle.model.decoder import Block
from treadle.model.masks import Mask
from treadle.model.operations import Operations

_CACHED_VALUES = 1 << 19


class CpuOperations(Operations):
    """Without a `library`, matmuls are PyTorch's."""

    def __init__(self, library: Library | None, *, blocked_attention: bool) -> None:
        self._library, self._blocked_attention = library, blocked_attention

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        if self._library is None:
            return super().linear(x, weight)
        return library_linear(x, weight, self._library)

    def grouped_linear(self, x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
        if self._library == "own":  # oneDNN would prepare anew for each number of rows.
            return own_grouped_linear(x, weight, counts)
        return super().grouped_linear(x, weight, counts)

    def mask(self, documents: Tensor, dtype: torch.dtype, window: int | None) -> Mask:
        if self._blocked_attention:
            return first_keys_mask(documents, dtype, window)
        return super().mask(documents, dtype, window)

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Mask, softmax: Softmax
    ) -> Tensor:
        if self._blocked_attention:
            assert softmax.is_plain, "the kernel has neither caps nor sinks"
            return blocked_attend(queries, keys, values, mask)
        return super().attend(queries, keys, values, mask, softmax)

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        if self._library is None:
            return super().matmul(left, right)
        return own_matmul(left, right) if self._library == "own" else onednn_matmul(left, right)

    def add_matmul(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        if self._library == "own":
            add_product(total, left, right)
        elif self._library == "onednn":
            self.add(total, onednn_matmul(left, right))
        else:
            super().add_matmul(total, left, right)

    def add(self, total: Tensor, part: Tensor) -> None:
        """Taken whole, `part` would first be copied to fp32."""
        for pair in zip(_in_cache(total), _in_cache(part), strict=True):
            super().add(*pair)

    def exponentiate(self, logits: Tensor, cap: float | None) -> tuple[Tensor, Tensor, Tensor]:
        plain = super().exponentiate
        _, tops, sums = zip(*(plain(part, cap) for part in _in_cache(logits)), strict=True)
        return logits, torch.cat(tops), torch.cat(sums)


class FusedOperations(CpuOperations):
    """Whole blocks run in C++, and so do the passes over the logits."""

    def __init__(self, library: Library | None, dtype: torch.dtype, *, is_tied: bool) -> None:
        super().__init__(library, blocked_attention=True)
        self._dtype, self._is_tied = dtype, is_tied

    def fuse(self, blocks: list[Block]) -> None:
        products = self._products()
        for block in filter(is_fusable, blocks):
            block.forward = partial(fused_forward, products, block, makeup(block))  # type: ignore[method-assign]

    def embed(self, tokens: Tensor, table: Tensor) -> Tensor:
        if self._is_tied and (table.dim(), table.dtype) == (2, torch.float32):
            # The head makes the whole gradient, so this need only add the rows that it used.
            return F.embedding(tokens, table, sparse=True)
        return super().embed(tokens, table)

    def norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        return fused_norm(self._dtype, eps, x, gain)

    def add(self, total: Tensor, part: Tensor) -> None:
        rows.add_in_place(total, part)

    def exponentiate(self, logits: Tensor, cap: float | None) -> tuple[Tensor, Tensor, Tensor]:
        return rows.exponentiate(logits) if cap is None else super().exponentiate(logits, cap)

    def gradient_so_far(self, head: Tensor) -> Tensor | None:
        if head.grad is not None and head.grad.dtype == torch.float32:
            return head.grad
        return None

    def _products(self) -> Products:
        if self._library == "own":
            return OwnProducts(self._dtype)
        matmul = torch.matmul if self._library is None else onednn_matmul
        return Products(self._dtype, matmul, matmul if self._library == "onednn" else torch.matmul)


def _in_cache(matrix: Tensor) -> tuple[Tensor, ...]:
    """Where no compiler fuses the passes, they take only as many rows as stay in the cache."""
    if torch.compiler.is_compiling():
        return (matrix,)
    return torch.split(matrix, max(1, _CACHED_VALUES // matrix.shape[1]))
