"""How a block is compiled, in a run and in the check before it."""

from collections.abc import Callable
from typing import Any

import torch

from treadle.devices.torch_settings import override
from treadle.model.attention import MOST_GRAPHS


def compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
    """With static shapes, because a graph must not depend on which batch came first."""
    forward = torch.compile(forward, dynamic=False)
    override(torch._dynamo.config, "recompile_limit", MOST_GRAPHS)  # A campaign needs many.
    return forward
