"""Tensor parallelism, as Megatron has it.

Each rank keeps a plain slice of every matrix, and of the vocabulary. Between the attention and
feed-forward layers it holds only its part of the sequence.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from treadle.model.decoder import Decoder
from treadle.model.layers import Embedding, Linear, RMSNorm
from treadle.model.loss import WholeVocabulary
from treadle.model.steps import StepAction, StepSettings
from treadle.parallel.collectives import gather_sequence, scatter_sequence
from treadle.parallel.slices import ParameterSlice


def split_tensors(model: Decoder, group: dist.ProcessGroup) -> None:
    """Shrink the parameters of a model on the meta device, and add the collectives."""
    model.model.embed_tokens = _SplitEmbedding(model.shape.vocab_size, model.shape.width, group)
    for name, parameter in list(model.named_parameters()):
        if (dimension := model.table[name].split_dim) is not None:
            owner, _, attribute = name.rpartition(".")
            piece = parameter.chunk(group.size(), dimension)[0]
            setattr(model.get_submodule(owner), attribute, nn.Parameter(torch.empty(piece.shape)))
    for spec in model.table.values():
        layer = model.get_submodule(spec.path)
        if isinstance(layer, Linear) and spec.split_dim == 1:
            layer.bias_share = 1 / group.size()
        if isinstance(layer, RMSNorm) and spec.split_dim is not None:
            layer.forward = partial(_split_norm, layer, group)  # type: ignore[method-assign]

    def gather_input(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return (gather_sequence(inputs[0], group), *inputs[1:])

    def scatter_output(_: nn.Module, __: Any, output: Tensor) -> Any:
        return scatter_sequence(output, group)

    for block in model.blocks:
        for branch in (block.self_attn, block.mlp):
            branch.register_forward_pre_hook(gather_input)
            branch.register_forward_hook(scatter_output)
    model.model.norm.register_forward_hook(lambda _, __, x: gather_sequence(x, group))
    model.loss.vocabulary = _SplitVocabulary(model.shape.vocab_size, group)


class SumNormGradients(StepAction):
    """What every rank has whole, such as a norm, gets only a partial sum of its gradient here."""

    def __init__(self, parts: list[ParameterSlice], group: dist.ProcessGroup) -> None:
        self._parts = [part for part in parts if part.spec.split_dim is None]
        self._group = group

    def before_update(self, controls: StepSettings) -> None:
        grads = [part.grad for part in self._parts]
        joined = torch.cat(grads)
        dist.all_reduce(joined, group=self._group)
        for grad, total in zip(grads, joined.split([len(grad) for grad in grads]), strict=True):
            grad.copy_(total)


def _split_norm(norm: RMSNorm, group: dist.ProcessGroup, x: Tensor) -> Tensor:
    """Over a whole projection, of which each rank has some heads."""
    x = x.float()
    by_rank = gather_sequence(x.square().mean(dim=-1, keepdim=True)[:, None], group)
    return x * torch.rsqrt(by_rank.mean(dim=1) + norm.eps) * norm.gain()


class _SplitEmbedding(Embedding):
    def __init__(self, vocab_size: int, width: int, group: dist.ProcessGroup) -> None:
        super().__init__(vocab_size, width)
        self._group = group

    def forward(self, tokens: Tensor) -> Tensor:
        local = tokens - self._group.rank() * len(self.weight)
        is_here = (local >= 0) & (local < len(self.weight))
        rows = super().forward(local * is_here) * is_here[..., None]
        return scatter_sequence(rows, self._group)


class _SplitVocabulary(WholeVocabulary):
    def __init__(self, vocab_size: int, group: dist.ProcessGroup) -> None:
        self.first_id = group.rank() * vocab_size // group.size()
        self.ranks = group.size()
        self._group = group

    def combine(self, log_sum: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        by_rank = gather_sequence(torch.stack([log_sum, chosen])[:, None], self._group)
        return by_rank[0].logsumexp(dim=0), by_rank[1].sum(dim=0)
