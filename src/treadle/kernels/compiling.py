"""How a block is compiled, in a run and in the check before it."""

from collections.abc import Callable
from typing import Any

import torch

from treadle.devices.torch_settings import override
from treadle.model.attention import MOST_GRAPHS

_budget_of_graphs: float | None = None


def compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
    """With static shapes, because a graph must not depend on which batch came first."""
    forward = torch.compile(forward, dynamic=False)
    override(torch._dynamo.config, "recompile_limit", MOST_GRAPHS)  # A campaign needs many.
    return forward


def keep_activations(budget: float | None, device_type: str) -> None:
    """Tell the compiler how much to keep for the backward pass."""
    from torch._functorch import config as partitioner

    global _budget_of_graphs
    if budget != _budget_of_graphs:  # An earlier run's graphs would be taken, whatever they keep.
        torch._dynamo.reset_code_caches()
        _budget_of_graphs = budget
    override(partitioner, "activation_memory_budget", 1.0 if budget is None else budget)
    # Norms' outputs and the gated product are a quarter of the activations, and cheap to redo.
    override(partitioner, "ban_recompute_materialized_backward", device_type != "cpu")
