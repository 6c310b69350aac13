"""Expert parallelism: each rank of a group has some of the experts, and tokens travel to them."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from treadle.model.decoder import Decoder
from treadle.model.experts import Experts
from treadle.model.steps import StepAction, StepSettings
from treadle.parallel.collectives import all_to_all
from treadle.parallel.slices import ParameterSlice


def experts_in(module: nn.Module) -> list[Experts]:
    return [each for each in module.modules() if isinstance(each, Experts)]


def split_experts(model: Decoder, group: dist.ProcessGroup) -> None:
    """Shrink the parameters of a model on the meta device, and add the transfers."""
    for experts in experts_in(model):
        for layer in experts.modules():
            for name, whole in list(layer.named_parameters(recurse=False)):
                own = whole.new_empty(len(whole) // group.size(), *whole.shape[1:])
                setattr(layer, name, nn.Parameter(own, whole.requires_grad))
        # How many rows arrive differs each time, so no static graph could hold this.
        experts.forward = torch.compiler.disable(partial(_at_owners, experts.forward, group))  # type: ignore[method-assign]


class AverageExpertGradients(StepAction):
    """An expert's gradient is a sum over its group's ranks, where all others are means.

    FSDP2's `set_gradient_divide_factor` divides twice where there is only one shard.
    """

    def __init__(self, parts: list[ParameterSlice], ranks: int) -> None:
        self._parts = [p for p in parts if p.spec.is_per_expert and p.parameter.requires_grad]
        self._ranks = ranks

    def before_update(self, controls: StepSettings) -> None:
        if self._parts:
            torch._foreach_div_([part.grad for part in self._parts], self._ranks)


def _at_owners(
    forward: Callable[[Tensor, Tensor], Tensor],
    group: dist.ProcessGroup,
    rows: Tensor,
    counts: Tensor,
) -> Tensor:
    leaving = counts.view(group.size(), -1)  # [rank, its expert]
    arriving = all_to_all(leaving, group)
    sent, received = _rows_by_rank(leaving, arriving)
    arrived = all_to_all(rows, group, sent, received)
    # They come sorted by rank first, and are needed sorted by expert.
    runs = torch.repeat_interleave(arriving.flatten(), output_size=len(arrived))
    order = (runs % arriving.shape[1]).argsort(stable=True)
    outputs = forward(arrived.index_select(0, order), arriving.sum(dim=0))
    return all_to_all(outputs.index_select(0, order.argsort()), group, received, sent)


def _rows_by_rank(leaving: Tensor, arriving: Tensor) -> list[list[int]]:
    """The host waits for these. Without them, every buffer would need room for the worst case."""
    return torch.stack([leaving, arriving]).sum(dim=-1).tolist()
