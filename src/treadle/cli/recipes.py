"""`init` and `plan`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.cli.output import JsonFlag, show
from treadle.cli.plugin_flag import PluginFlag
from treadle.console import short_count
from treadle.errors import InputError
from treadle.importers.detect import read_recipe
from treadle.plugins.registry import load_plugins
from treadle.recipe.starters import starter_recipe

if TYPE_CHECKING:
    from treadle.planning.links import Traffic
    from treadle.planning.plan import Plan, StagePlan

_UNKNOWN = "depends on the data"


def init(template: str = "pretrain", /, *, json: JsonFlag = False) -> None:
    """Print a short, commented recipe.

    Parameters
    ----------
    template
        One of pretrain, continue, finetune, low-bit, diloco and gossip.
    """
    text = starter_recipe(template)
    show({"template": template, "recipe": text}, text.rstrip("\n"), as_json=json)


def plan(
    recipe: Path,
    /,
    *overrides: str,
    devices: int = 1,
    lr_at: str = "",
    device_memory: float = 80.0,
    device_tflops: float | None = None,
    bandwidth: float | None = None,
    plugin: PluginFlag = (),
    json: JsonFlag = False,
) -> None:
    """Say what a recipe will cost. It needs neither the data nor the device.

    Parameters
    ----------
    recipe
        A recipe, or another trainer's file for a single run.
    overrides
        Changes to it, such as train.steps=100.
    devices
        How many devices the run will have.
    lr_at
        Steps whose learning rate to show, separated by commas. The first is step 1.
    device_memory
        One device's memory in GiB.
    device_tflops
        One device's peak TFLOP/s, to estimate the time. Default: an H100's 989, and none
        for a CPU. An A100 has 312.
    bandwidth
        Each worker's or replica's link in Mbit/s, to add the wait for it to the time.
    """
    load_plugins(plugin)
    loaded = read_recipe(recipe, overrides)
    from treadle.planning.plan import plan as make_plan

    result = make_plan(
        loaded,
        devices,
        _steps(lr_at),
        device_memory_gib=device_memory,
        device_tflops=device_tflops,
        bandwidth_mbit=bandwidth,
    )
    show(asdict(result), describe_plan(result, devices), as_json=json)


def _steps(text: str) -> list[int]:
    try:
        return [int(step) for step in text.split(",") if step.strip()]
    except ValueError:
        raise InputError(f"--lr-at takes whole steps such as 1,100,2000, not '{text}'.") from None


def describe_plan(plan: "Plan", devices: int, *, with_time: bool = True) -> str:
    memory = ", ".join(f"{name} {size:.3g}" for name, size in plan.memory_gib.items())
    lines = {
        "parameters": f"{plan.parameters:,}",
        "steps": f"{plan.steps:,}" if plan.steps else _UNKNOWN,
        "tokens": f"{plan.tokens:,} ({short_count(plan.tokens)})" if plan.tokens else _UNKNOWN,
        "tokens per step": f"{plan.tokens_per_step:,}",
        "learning rate": ", ".join(f"{lr:.4g} at step {step}" for step, lr in plan.lr_at.items())
        or _UNKNOWN,
        "layout": f"{plan.layout}, micro-batch {plan.micro_batch_size}",
        "memory per device": f"{plan.memory_per_device_gib:.3g} GiB ({memory})",
        "disk": f"{plan.disk_gib:.3g} GiB at most, {plan.checkpoint_gib:.3g} for each checkpoint",
    }
    if plan.traffic:
        lines |= _traffic(plan.traffic)
    if with_time:
        lines["time"] = _time(plan, devices)
    if plan.active_parameters < plan.parameters:
        lines["parameters"] += f", of which {plan.active_parameters:,} are active for a token"
    if len(plan.stages) > 1:
        del lines["tokens per step"]
        lines |= {
            (f"stage {number}" if number else "at first"): _stage(stage)
            for number, stage in enumerate(plan.stages)
        }
    return "\n".join([*(f"{name:<18} {value}" for name, value in lines.items()), *plan.notes])


def _stage(stage: "StagePlan") -> str:
    span = f"from step {stage.first_step:,}, {stage.tokens:,} tokens: " if stage.tokens else ""
    weights = ", ".join(f"{name} {weight:g}" for name, weight in (stage.weights or {}).items())
    return (
        f"{span}{stage.batch_size} x {stage.seq_len:,}, micro-batch {stage.micro_batch_size}, "
        f"{stage.memory_per_device_gib:.3g} GiB{weights and '; '}{weights}"
    )


def _traffic(traffic: "Traffic") -> dict[str, str]:
    sent = f"{_size(traffic.bytes_per_step)} a step from each of {traffic.workers} workers"
    lines = {"traffic": f"{sent}, by {traffic.method}"}
    if (period := traffic.steps_between_exchanges) > 1:
        lines["traffic"] += f": up to {_size(traffic.bytes_per_exchange)} every {period} steps"
    if traffic.bytes_per_validation:
        lines["traffic"] += f"; and {_size(traffic.bytes_per_validation)} for a validation"
    if traffic.seconds_per_exchange is not None and traffic.seconds_per_checkpoint is not None:
        lines["link"] = (
            f"at {traffic.bandwidth_mbit:,g} Mbit/s, {_seconds(traffic.seconds_per_exchange)} for "
            f"an exchange, and {_seconds(traffic.seconds_per_checkpoint)} for a checkpoint"
        )
    return lines


def _size(count: float) -> str:
    """20403520 -> '20.4 MB'."""
    short = short_count(count)
    return f"{short} B" if short[-1].isdigit() else f"{short[:-1]} {short[-1].replace('B', 'G')}B"


def _seconds(seconds: float) -> str:
    from treadle.reports.tables import duration

    return duration(seconds) if seconds >= 10 else f"{seconds:.2g}s"


def _time(plan: "Plan", devices: int) -> str:
    from treadle.planning.plan import ASSUMED_UTILISATION
    from treadle.reports.tables import duration

    if plan.device_tflops is None:
        return "depends on the device; give --device-tflops"
    if plan.hours is None:
        return _UNKNOWN
    length = "under a minute" if plan.hours < 1 / 60 else f"about {duration(plan.hours * 3600)}"
    speed = f"{ASSUMED_UTILISATION:.0%} of {devices} x {plan.device_tflops:g} TFLOP/s"
    if plan.hours_waiting is None:
        return f"{length}, at {speed}"
    return f"{length}, at {speed}; {plan.hours_waiting / plan.hours:.0%} of it waits for the link"
