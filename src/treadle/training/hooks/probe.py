"""Statistics of each layer's weights, activations and gradients."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from treadle.files import write_json
from treadle.reports.curves import PROBE_FOLDER, PROBE_FORMAT
from treadle.training.hooks.base import Hook, RunInfo, StepReport

Rerun = Callable[[], AbstractContextManager[object]]
"""A forward and backward pass on one micro-batch, whose gradients last until the block ends."""
Statistics = dict[str, float]

QUANTILES = {"p01": 0.01, "p25": 0.25, "p50": 0.5, "p75": 0.75, "p99": 0.99}
QUANTILE_SAMPLE = 1 << 16


class ProbeHook(Hook):
    def __init__(self, run: RunInfo, every: int, model: nn.Module, rerun: Rerun) -> None:
        self._run = run
        self._every = every
        self._model = model
        self._rerun = rerun

    def on_step(self, report: StepReport) -> None:
        if report.step % self._every:
            return
        modules = probe(self._model, self._rerun)  # On every rank: it gathers sharded tensors.
        if self._run.rank == 0:
            path = self._run.folder.path / PROBE_FOLDER / f"step-{report.step}.json"
            path.parent.mkdir(exist_ok=True)
            write_json(
                path, {"format_version": PROBE_FORMAT, "step": report.step, "modules": modules}
            )


def probe(model: nn.Module, rerun: Rerun) -> dict[str, dict[str, Statistics]]:
    """By module: `input`, `output`, `output_gradient`, and each parameter with its gradient."""
    found: dict[str, dict[str, Statistics]] = defaultdict(dict)

    def record(name: str, kind: str, value: object) -> None:
        if isinstance(value, Tensor) and value.is_floating_point():
            found[name][kind] = statistics(value)

    def observe(name: str, _: nn.Module, inputs: tuple[Any, ...], output: object) -> None:
        if "output" in found[name]:  # Recomputation runs a block a second time.
            return
        record(name, "input", inputs[0] if inputs else None)
        record(name, "output", output)
        if isinstance(output, Tensor) and output.requires_grad:
            output.register_hook(partial(record, name, "output_gradient"))

    modules = {
        name: module
        for name, module in model.named_modules()
        if any(True for _ in module.parameters(recurse=False))
    }
    with ExitStack() as stack:
        for name, module in modules.items():
            stack.enter_context(module.register_forward_hook(partial(observe, name)))
        stack.enter_context(rerun())
        for name, module in modules.items():
            for kind, parameter in module.named_parameters(recurse=False):
                record(name, kind, parameter)
                record(name, "gradient" if kind == "weight" else f"{kind}_gradient", parameter.grad)
    return dict(found)


@torch.no_grad()
def statistics(tensor: Tensor) -> Statistics:
    """Moments and extremes of all the values; quantiles of a sample where there are many."""
    whole: Tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    values = whole.detach().flatten().float()
    std, mean = torch.std_mean(values, correction=0)
    scaled = (values - mean) / std
    sample = values
    if len(values) > QUANTILE_SAMPLE:  # Its own generator leaves training's random state alone.
        generator = torch.Generator().manual_seed(0)
        sample = values[torch.randint(len(values), (QUANTILE_SAMPLE,), generator=generator)]
    quantiles = sample.cpu().quantile(torch.tensor(list(QUANTILES.values())))
    moments = {
        "mean": mean,
        "std": std,
        "skew": scaled.pow(3).mean(),
        "kurtosis": scaled.pow(4).mean(),
        "min": values.min(),
        "max": values.max(),
    }
    named = moments | dict(zip(QUANTILES, quantiles, strict=True))
    return {name: value.item() for name, value in named.items()}
