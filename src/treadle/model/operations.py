"""The operations that the decoder is made of, in plain PyTorch.

A back end in `kernels/` overrides some of them. A run takes it only if it computes the same as
this class does, so an edit here counts as much as one to the decoder.

A parameter may have a leading dimension of workers. The input's first dimension then holds
the workers' sequences, one worker after the other.
"""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.model.attention import Softmax, attend
from treadle.model.grouped import grouped_linear
from treadle.model.masks import Mask, dense_mask


class Operations:
    def embed(self, tokens: Tensor, table: Tensor) -> Tensor:
        if table.dim() == 3:
            workers, vocab_size, _ = table.shape
            offsets = torch.arange(workers, device=tokens.device)[:, None] * vocab_size
            tokens = (tokens.reshape(workers, -1) + offsets).view(tokens.shape)
        return F.embedding(tokens, table.flatten(0, -2))

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        """x @ weight.T, as one batched matmul where workers are packed."""
        rows = x.reshape(*weight.shape[:-2], -1, x.shape[-1])
        return (rows @ weight.mT).view(*x.shape[:-1], -1)

    def grouped_linear(self, x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
        """The first counts[0] rows @ weight[0].T, and so on, in the type of x."""
        return grouped_linear(x, weight, counts)

    def norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        if gain.dim() == 1:
            return F.rms_norm(x, gain.shape, gain, eps)
        return per_worker(torch.mul, F.rms_norm(x, x.shape[-1:], eps=eps), gain)

    def mask(self, documents: Tensor, dtype: torch.dtype, window: int | None) -> Mask:
        """In the form that this class's `attend` reads."""
        return dense_mask(documents, dtype, window=window)

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Mask, softmax: Softmax
    ) -> Tensor:
        return attend(queries, keys, values, mask, softmax)

    # The loss computes its own gradients, so what follows runs outside autograd.

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        return left @ right

    def add_matmul(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        """`total` is fp32."""
        if left.dtype == total.dtype:
            total.addmm_(left, right)
        else:
            self.add(total, left @ right)

    def add(self, total: Tensor, part: Tensor) -> None:
        total.add_(part)

    def exponentiate(self, logits: Tensor, cap: float | None) -> tuple[Tensor, Tensor, Tensor]:
        """Overwrite each row with exp(row - its maximum). Return those, the maxima and the sums.

        With a `cap` all three are of the capped logits, and the first is times the cap's slope.
        """
        powers = logits.float()
        if cap is not None:
            powers.div_(cap).tanh_()
            slopes = 1 - powers.square()
            powers.mul_(cap)
        tops = powers.amax(dim=1, keepdim=True)
        powers.sub_(tops).mul_(math.log2(math.e)).exp2_()  # It can be four times as fast as exp.
        sums = powers.sum(dim=1)
        if cap is not None:
            powers.mul_(slopes)
        return logits.copy_(powers), tops[:, 0], sums

    def sum_exponentials(self, logits: Tensor, cap: float | None) -> tuple[Tensor, Tensor]:
        """Only the maxima and the sums. It too may overwrite `logits`."""
        return self.exponentiate(logits, cap)[1:]

    def gradient_so_far(self, head: Tensor) -> Tensor | None:
        """The head's gradient from earlier micro-batches, if the loss may add to it in place."""
        return None

    def compile_loss(self) -> None:
        self.exponentiate = torch.compile(self.exponentiate, dynamic=True)  # type: ignore[method-assign]
        self.add = torch.compile(self.add, dynamic=False)  # type: ignore[method-assign]

    @contextmanager
    def uncompiled(self) -> Iterator[None]:
        """Run compiled code as it was written, so that a side task compiles nothing new."""
        may_be_compiled = "torch._dynamo" in sys.modules  # Importing it takes seconds.
        with torch.compiler.set_stance("force_eager") if may_be_compiled else nullcontext():
            yield


def per_worker(operation: Callable[[Tensor, Tensor], Tensor], x: Tensor, vector: Tensor) -> Tensor:
    if vector.dim() == 1:
        return operation(x, vector)
    workers, size = vector.shape
    return operation(x.reshape(workers, -1, size), vector[:, None]).view(x.shape)
