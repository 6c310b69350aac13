"""What `auto` comes to on this hardware. Checkpoints record it, so that a resumed run is exact."""

import importlib.util
import os
import platform
import shutil
import sysconfig
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import torch

from treadle.console import note, warn
from treadle.data.order.stages import Reading
from treadle.devices.choice import pick_dtype
from treadle.errors import RecipeError
from treadle.host_memory import host_memory_bytes
from treadle.kernels.comparison import as_far_as_they_agree, as_far_as_they_agree_on_gpu
from treadle.kernels.limits import has_plain_layers
from treadle.kernels.selection import Kernels, has_fusable_blocks
from treadle.kernels.trials import fastest_kernels, fp32_is_faster, processor_name
from treadle.model.attention import FLEX_HEAD_DIMS
from treadle.parallel.layout import DeviceLayout, choose_layout
from treadle.parallel.world import World
from treadle.planning.compiling import wants_compiling
from treadle.planning.graphs import suits_graph
from treadle.planning.lengths import MOST_LENGTHS, first_steps, padded_lengths, tokens_in
from treadle.planning.memory import MemoryEstimate
from treadle.planning.preflight import ResolvedRun
from treadle.planning.second_model import second_bytes
from treadle.recipe.features import Parallel
from treadle.recipe.overrides import flatten
from treadle.recipe.schema import HARDWARE_KEYS, is_under
from treadle.sections.marks import earlier_defaults
from treadle.transforms.float8 import check_float8


@dataclass(frozen=True)
class HardwarePlan:
    layout: DeviceLayout
    precision: str
    micro_batch_size: int
    compile: bool
    kernels: Kernels
    stage_micro_batches: dict[str, int] = field(default_factory=dict)
    """Those of the stages with other sizes, by `Reading.size`."""
    recompute: bool = False
    """Whether all blocks are recomputed though the recipe does not ask it, so that the run fits."""
    padded_lengths: list[int] = field(default_factory=list)
    """Of compiled passes over examples. See `Packing.lengths`."""
    graphed: bool = False
    """Whether steps are replayed as a CUDA graph."""

    def micro_batch_in(self, reading: Reading) -> int:
        return self.stage_micro_batches.get(reading.size, self.micro_batch_size)

    def with_micro_batch(self, reading: Reading, size: int) -> Self:
        if reading.size not in self.stage_micro_batches:
            return replace(self, micro_batch_size=size)
        return replace(self, stage_micro_batches=self.stage_micro_batches | {reading.size: size})

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "bf16" else torch.float32

    @property
    def mode(self) -> str:
        mode = "compiled" if self.compile else "fused" if self.kernels.fused else "eager"
        return f"{mode}, CUDA graph" if self.graphed else mode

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
    return _circumstances(prepared, world) | {"chosen": asdict(choices)}


def is_for_this_hardware(recorded: dict[str, Any], prepared: ResolvedRun, world: World) -> bool:
    """And for these values of the recipe's hardware keys."""
    before_newer_keys = flatten({"parallel": earlier_defaults(Parallel, edition=1)})
    recorded = recorded | {"asked": before_newer_keys | recorded["asked"]}
    return all(recorded[key] == now for key, now in _circumstances(prepared, world).items())


def _circumstances(prepared: ResolvedRun, world: World) -> dict[str, Any]:
    asked = flatten(prepared.recipe.to_dict())
    return {
        "hardware": describe_hardware(world),
        "asked": {key: value for key, value in asked.items() if is_under(key, HARDWARE_KEYS)},
    }


def choose(prepared: ResolvedRun, world: World, recorded: dict[str, Any] | None) -> HardwarePlan:
    """Reuse what a checkpoint has `recorded`, if the hardware and its keys are the same.

    A CPU's kernels are tried at the sizes before any stage, so no stage changes earlier steps.
    """
    plan, memory = _choose_at_start(prepared, world, recorded), _memory_bytes(world)
    estimate = MemoryEstimate(
        prepared.recipe,
        plan.layout,
        world.device.type,
        plan.precision,
        prepared.corpus.has_examples,
    )
    estimate = replace(estimate, is_compiled=plan.compile, recompute=plan.recompute)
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
        if is_for_this_hardware(recorded, prepared, world) and _holds(earlier, prepared, world):
            if prepared.recipe.exchange:  # Stored runs may have their workers as replicas.
                return replace(earlier, layout=choose_layout(prepared.recipe, world.size, 1, 0))
            return earlier
        note("The hardware or its settings have changed, so rounding will differ from here on.")
    recipe, device = prepared.recipe, world.device
    memory = _memory_bytes(world)
    layout = choose_layout(recipe, world.size, world.per_node, memory, second_bytes(recipe))
    dtype = pick_dtype(device, recipe.train.precision)
    may_be_slow = (device.type, recipe.train.precision, dtype) == ("cpu", "auto", torch.bfloat16)
    if may_be_slow and fp32_is_faster(prepared.shape, recipe.data):
        dtype = torch.float32
    precision = "bf16" if dtype == torch.bfloat16 else "fp32"
    if recipe.float8:
        check_float8(recipe.float8, device, dtype)
    estimate = MemoryEstimate(recipe, layout, device.type, precision, prepared.corpus.has_examples)
    choose_paths = _choose_for_gpu if device.type == "cuda" else _choose_for_host
    return choose_paths(prepared, world, estimate, dtype)


def _choose_for_host(
    prepared: ResolvedRun, world: World, estimate: MemoryEstimate, dtype: torch.dtype
) -> HardwarePlan:
    """For a CPU, or for MPS."""
    recipe, kernels = prepared.recipe, Kernels()
    plan = _fitted(estimate, prepared, world, kernels)
    if world.device.type == "cpu" and recipe.train.kernels == "auto":
        kernels = fastest_kernels(prepared.shape, recipe.data, plan.micro_batch_size, dtype)
    can_fuse = _can_fuse(prepared, plan.layout, kernels, dtype)
    # Its compiled passes have one fixed size, which short examples would mostly fill with padding.
    flops = 0 if can_fuse or prepared.corpus.has_examples else _flops(prepared, world)
    compiles = _compiles(prepared, world, flops / torch.get_num_threads())
    kernels = replace(kernels, fused=can_fuse and not compiles)
    kernels, _ = _checked(kernels, prepared, world, dtype, compiles=compiles)
    return replace(plan, compile=compiles, kernels=kernels)


def _choose_for_gpu(
    prepared: ResolvedRun, world: World, estimate: MemoryEstimate, dtype: torch.dtype
) -> HardwarePlan:
    recipe, device, readers = prepared.recipe, world.device, estimate.layout.readers
    has_triton = recipe.train.kernels == "auto" and has_compiler(device)
    kernels = Kernels(flex_attention=_takes_flex(prepared, device), triton_loss=has_triton)
    flops, steps = _flops(prepared, world), []
    if has_examples := prepared.corpus.has_examples:
        steps = first_steps(prepared, readers * estimate.packed_workers)
        filled = fmean(tokens_in(rows) / len(rows) for rows in steps) / recipe.data.seq_len
        flops *= filled / MOST_LENGTHS if kernels.flex_attention else 0
    compiles = _compiles(prepared, world, flops)
    kernels, compiles = _checked(kernels, prepared, world, dtype, compiles=compiles)
    if has_examples and not kernels.flex_attention:  # Each pass would be padded to the full size.
        compiles &= wants_compiling(recipe, device.type, flops=0)
    plan = _fitted(replace(estimate, is_compiled=compiles), prepared, world, kernels)
    if compiles and has_examples and kernels.flex_attention:
        sequences = plan.micro_batch_size // estimate.packed_workers
        return replace(plan, padded_lengths=padded_lengths(steps, recipe.data.seq_len, sequences))
    return plan


def _fitted(
    estimate: MemoryEstimate, prepared: ResolvedRun, world: World, kernels: Kernels
) -> HardwarePlan:
    estimate = estimate.fitted(memory := _memory_bytes(world))
    if estimate.recompute:
        note("To fit into memory, this run recomputes its activations in the backward pass.")
    return HardwarePlan(
        estimate.layout,
        estimate.precision,
        estimate.micro_batch_size(memory),
        estimate.is_compiled,
        kernels,
        recompute=estimate.recompute,
        graphed=suits_graph(estimate, memory),
    )


def _holds(plan: HardwarePlan, prepared: ResolvedRun, world: World) -> bool:
    """Whether the fast paths of an earlier attempt are still there, and still right."""
    if (plan.compile or plan.kernels.triton_loss) and not has_compiler(world.device):
        return False
    if not plan.kernels.are_available(plan.dtype, prepared.shape.head_dim):
        return False
    kernels = replace(plan.kernels, flex_attention=_takes_flex(prepared, world.device))
    checked = _checked(kernels, prepared, world, plan.dtype, compiles=plan.compile)
    return checked == (plan.kernels, plan.compile)


def _checked(
    kernels: Kernels, prepared: ResolvedRun, world: World, dtype: torch.dtype, *, compiles: bool
) -> tuple[Kernels, bool]:
    shape, masked, device = prepared.shape, prepared.is_masked, world.device
    if device.type == "cuda":
        masked |= kernels.flex_attention
        return as_far_as_they_agree_on_gpu(
            kernels, shape, dtype, device, compiles=compiles, masked=masked
        )
    seq_len = prepared.recipe.data.seq_len
    return as_far_as_they_agree(kernels, shape, seq_len, masked=masked), compiles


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


def _flops(prepared: ResolvedRun, world: World) -> float:
    """Of the whole run on one device, if its rows are full."""
    stages = prepared.timeline.stages
    return stages.flops(prepared.steps, prepared.shape.flops_per_token) / world.size


def _compiles(prepared: ResolvedRun, world: World, flops: float) -> bool:
    recipe, device = prepared.recipe, world.device
    wanted = wants_compiling(recipe, device.type, flops)
    if wanted and not has_compiler(device):
        if recipe.train.activation_memory_budget is not None:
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
