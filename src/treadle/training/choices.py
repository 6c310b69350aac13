"""What `auto` comes to on this hardware. Checkpoints record it, so that a resumed run is exact."""

import importlib.util
import os
import platform
import shutil
import sysconfig
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch

from treadle.console import note, warn
from treadle.data.order.stages import Reading
from treadle.devices.choice import pick_dtype
from treadle.errors import RecipeError
from treadle.host_memory import host_memory_bytes
from treadle.kernels.comparison import as_far_as_they_agree
from treadle.kernels.limits import has_plain_layers
from treadle.kernels.selection import Kernels, has_fusable_blocks
from treadle.kernels.trials import fastest_kernels, fp32_is_faster, processor_name
from treadle.model.attention import FLEX_HEAD_DIMS
from treadle.parallel.layout import DeviceLayout, choose_layout
from treadle.parallel.world import World
from treadle.planning.memory import MemoryEstimate
from treadle.planning.preflight import ResolvedRun
from treadle.recipe.overrides import flatten
from treadle.recipe.schema import HARDWARE_KEYS, is_under
from treadle.transforms.float8 import check_float8

# A run of this many operations, for each thread or GPU, gains more than compiling costs it.
_WORTH_COMPILING = {"cpu": 5e13, "cuda": 3e16}


@dataclass(frozen=True)
class HardwarePlan:
    layout: DeviceLayout
    precision: str
    micro_batch_size: int
    compile: bool
    kernels: Kernels
    stage_micro_batches: dict[str, int] = field(default_factory=dict)
    """Those of the stages with other sizes, by `Reading.size`."""

    def micro_batch_in(self, reading: Reading) -> int:
        return self.stage_micro_batches.get(reading.size, self.micro_batch_size)

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "bf16" else torch.float32

    @property
    def mode(self) -> str:
        return "compiled" if self.compile else "fused" if self.kernels.fused else "eager"

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        layout, kernels = DeviceLayout(**values["layout"]), Kernels(**values["kernels"])
        return replace(cls(**values), layout=layout, kernels=kernels)


def describe_hardware(world: World) -> dict[str, Any]:
    on_gpu = world.device.type == "cuda"
    return {
        "device": world.device.type,
        "name": torch.cuda.get_device_name(world.device) if on_gpu else processor_name(),
        "processes": world.size,
        "threads": None if on_gpu else torch.get_num_threads(),
        "system": f"{platform.system()} {platform.machine()}",
    }


def record(choices: HardwarePlan, prepared: ResolvedRun, world: World) -> dict[str, Any]:
    asked = flatten(prepared.recipe.to_dict())
    return {
        "hardware": describe_hardware(world),
        "asked": {key: value for key, value in asked.items() if is_under(key, HARDWARE_KEYS)},
        "chosen": asdict(choices),
    }


def choose(prepared: ResolvedRun, world: World, recorded: dict[str, Any] | None) -> HardwarePlan:
    """Reuse what a checkpoint has `recorded`, if the hardware and its keys are the same.

    A CPU's kernels are tried at the sizes before any stage, so no stage changes earlier steps.
    """
    plan, memory = _choose_at_start(prepared, world, recorded), _memory_bytes(world)
    estimate = MemoryEstimate(prepared.recipe, plan.layout, world.device.type, plan.precision)
    sizes = dict(plan.stage_micro_batches)
    for stage in estimate.in_each(prepared.timeline.stages.readings):
        if stage.reading.size != estimate.reading.size:
            size = sizes.setdefault(stage.reading.size, stage.micro_batch_size(memory))
            if not stage.fits(size, memory):
                warn(
                    f"the stage from step {stage.reading.first_step} may not fit into the device's "
                    "memory. `treadle plan` says what would help."
                )
    return replace(plan, stage_micro_batches=sizes)


def _choose_at_start(
    prepared: ResolvedRun, world: World, recorded: dict[str, Any] | None
) -> HardwarePlan:
    if recorded is not None:
        earlier = HardwarePlan.from_dict(recorded["chosen"])
        now = record(earlier, prepared, world)
        if (
            all(now[key] == recorded[key] for key in ("hardware", "asked"))
            and (not earlier.compile or has_compiler(world.device))
            and earlier.kernels.flex_attention == _takes_flex(prepared, world.device)
            and earlier.kernels.are_available(earlier.dtype, prepared.shape.head_dim)
            and _checked(earlier.kernels, prepared) == earlier.kernels
        ):
            return earlier
        note("The hardware or its settings have changed, so rounding will differ from here on.")
    recipe, device = prepared.recipe, world.device
    memory = _memory_bytes(world)
    layout = choose_layout(recipe, world.size, world.per_node, memory)
    dtype = pick_dtype(device, recipe.train.precision)
    may_be_slow = (device.type, recipe.train.precision, dtype) == ("cpu", "auto", torch.bfloat16)
    if may_be_slow and fp32_is_faster(prepared.shape, recipe.data):
        dtype = torch.float32
    precision = "bf16" if dtype == torch.bfloat16 else "fp32"
    if recipe.float8:
        check_float8(recipe.float8, device, dtype)
    micro_batch_size = MemoryEstimate(recipe, layout, device.type, precision).micro_batch_size(
        memory
    )
    kernels = Kernels(flex_attention=_takes_flex(prepared, device))
    if device.type == "cpu" and recipe.train.kernels == "auto":
        kernels = fastest_kernels(prepared.shape, recipe.data, micro_batch_size, dtype)
    can_fuse = _can_fuse(prepared, layout, kernels, dtype)
    compiles = _compiles(prepared, world, can_fuse=can_fuse)
    kernels = _checked(replace(kernels, fused=can_fuse and not compiles), prepared)
    return HardwarePlan(layout, precision, micro_batch_size, compiles, kernels)


def _checked(kernels: Kernels, prepared: ResolvedRun) -> Kernels:
    seq_len = prepared.recipe.data.seq_len
    return as_far_as_they_agree(kernels, prepared.shape, seq_len, masked=prepared.is_masked)


def _takes_flex(prepared: ResolvedRun, device: torch.device) -> bool:
    recipe = prepared.recipe
    is_allowed = recipe.train.kernels == "auto" and recipe.train.compile is not False
    longest = prepared.timeline.stages.longest_row(prepared.steps)
    is_masked = prepared.is_masked or prepared.shape.needs_mask(longest)
    return is_masked and is_allowed and has_flex_attention(device, prepared.shape.head_dim)


def has_flex_attention(device: torch.device, head_dim: int) -> bool:
    """Before Ampere its tiles outgrow the shared memory, and on a CPU it has no backward pass."""
    return (
        device.type == "cuda"
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and head_dim in FLEX_HEAD_DIMS
        and has_compiler(device)
    )


def _can_fuse(
    prepared: ResolvedRun, layout: DeviceLayout, kernels: Kernels, dtype: torch.dtype
) -> bool:
    return (
        kernels.blocked_attention
        and has_plain_layers(prepared.recipe, layout)
        and has_fusable_blocks(prepared.shape)
        and replace(kernels, fused=True).are_available(dtype, prepared.shape.head_dim)
    )


def _memory_bytes(world: World) -> float:
    if world.device.type == "cuda":
        return float(torch.cuda.get_device_properties(world.device).total_memory)
    return float(host_memory_bytes() / world.per_node)


def _compiles(prepared: ResolvedRun, world: World, *, can_fuse: bool) -> bool:
    recipe, device = prepared.recipe, world.device
    needed = recipe.train.activation_memory_budget is not None
    wanted = needed or recipe.train.compile is True
    # Compiled passes have one fixed size, which short examples would mostly fill with padding.
    if recipe.train.compile == "auto" and not can_fuse and not prepared.corpus.has_examples:
        flops = prepared.timeline.stages.flops(prepared.steps, prepared.shape.flops_per_token)
        units = world.size * (torch.get_num_threads() if device.type == "cpu" else 1)
        operations = flops / units
        wanted |= operations > _WORTH_COMPILING.get(device.type, float("inf"))
    if wanted and not has_compiler(device):
        if needed:
            raise RecipeError("train.activation_memory_budget needs a compiler, and there is none.")
        note(f"There is no compiler for {device.type} here, so the model runs eagerly and slower.")
        return False
    return wanted


def has_compiler(device: torch.device) -> bool:
    if device.type == "cuda":
        # Triton builds a launcher in C for each kernel, against Python's own headers.
        compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
        return (
            bool(importlib.util.find_spec("triton"))
            and any(map(shutil.which, compilers))
            and Path(sysconfig.get_path("include"), "Python.h").exists()
        )
    default = "clang++" if platform.system() == "Darwin" else "g++"
    return device.type == "cpu" and shutil.which(os.environ.get("CXX", default)) is not None
