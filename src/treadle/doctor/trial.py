"""Training a tiny model on one fast path, and on the plain one."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from treadle.data.rows import IGNORED, Row
from treadle.devices.choice import is_out_of_memory
from treadle.doctor.fast_paths import HEAD_DIM, FastPath
from treadle.doctor.generation_trial import GREEDY_LIMITS, greedy_error
from treadle.model.init import RandomWeights
from treadle.model.loss import Targets
from treadle.model.steps import StepSettings
from treadle.parallel.layout import DeviceLayout
from treadle.parallel.world import World
from treadle.planning.resolve import resolve_offline
from treadle.recipe.schema import Recipe
from treadle.training.assembly import build_worker
from treadle.training.choices import HardwarePlan, has_compiler
from treadle.training.feed import MicroBatch, Packing, StepBatch
from treadle.training.graphed import GraphedSteps
from treadle.training.objectives.means import Means
from treadle.training.worker import Worker

_STEPS, _SEQUENCES, _VOCABULARY = 3, 2, 512
_LENGTH = 272  # Several of any kernel's blocks, and a part of one.
_EXAMPLES, _PADDED = (200, 150, 17, 180, 131, 40), 384  # Tokens, of which each pass has under 384.
_MODEL = {"width": 128, "layers": 2, "heads": 4, "kv_heads": 2, "head_dim": HEAD_DIM, "ffn": 256}
# For the loss in nats, and for a gradient's error over its norm.
_LIMITS = {"fp32": (1e-3, 1e-3), "bf16": (2e-2, 4e-2), "float8": (1e-1, 3e-1)}


@dataclass(frozen=True)
class Verdict:
    path: str
    status: Literal["agrees", "differs", "fails", "unavailable"]
    detail: str = ""
    loss_error: float | None = None
    """The largest over the steps."""
    gradient_error: float | None = None
    """The largest over the parameters, in the first step."""


def title(path: FastPath) -> str:
    return f"{path.device} {path.precision} {path.name}"


def try_path(path: FastPath) -> Verdict:
    if path.generates:
        error, limit = greedy_error(path.device, path.precision), GREEDY_LIMITS[path.precision]
        detail = f"a greedy token trails the likeliest by {error:.2g} nats (limit {limit:g})"
        if error <= limit:
            return Verdict(title(path), "agrees", loss_error=error)
        return Verdict(title(path), "differs", detail, error)
    needs_compiler = path.compile or path.kernels.triton_loss
    if needs_compiler and not has_compiler(torch.device(path.device)):
        needs = "Triton, a C compiler and Python.h" if path.device == "cuda" else "a C++ compiler"
        return Verdict(title(path), "unavailable", f"it needs {needs}")
    if not path.kernels.are_available(_choices(path).dtype, HEAD_DIM):
        return Verdict(title(path), "unavailable", "this processor or compiler cannot serve it")
    plain = FastPath("plain", "cpu", "fp32", masked=path.masked, padded=path.padded)
    expected_losses, expected = _train(replace(plain, levels=path.levels, workers=path.workers))
    losses, gradients = _train(path)
    loss_error = _error(losses - expected_losses)
    errors = {name: _error((gradients[name] - x).norm() / x.norm()) for name, x in expected.items()}
    loss_limit, gradient_limit = _LIMITS["float8" if path.float8 else path.precision]
    differences = []
    if loss_error > loss_limit:
        differences.append(f"the loss is off by {loss_error:.2g} (limit {loss_limit:g})")
    worst = max(errors, key=errors.__getitem__)
    if count := sum(error > gradient_limit for error in errors.values()):
        differences.append(
            f"{count} of {len(errors)} gradients are off, most of all that of {worst}, "
            f"by {errors[worst]:.2g} of its norm (limit {gradient_limit:g})"
        )
    detail = "; ".join(differences)
    return Verdict(
        title(path), "differs" if detail else "agrees", detail, loss_error, errors[worst]
    )


def _error(difference: Tensor) -> float:
    return difference.abs().nan_to_num(nan=torch.inf).max().item()


def _choices(path: FastPath) -> HardwarePlan:
    return HardwarePlan(DeviceLayout(), path.precision, _SEQUENCES, path.compile, path.kernels)


def _train(path: FastPath) -> tuple[Tensor, dict[str, Tensor]]:
    """Each step's loss, and the first one's gradients. The last loss is a validation's."""
    values = {
        "model": _MODEL | {"vocab_size": _VOCABULARY},
        "data": {"sources": {"unused": "unused"}, "seq_len": _LENGTH},
        "optimizer": {"name": "muon"},
        "float8": {"recipe": "rowwise"} if path.float8 else None,
        "quantize": {"levels": path.levels} if path.levels else None,
        "gossip": {"workers": path.workers} if path.workers > 1 else None,
    }
    recipe = resolve_offline(Recipe.from_dict(values), lambda _: None)
    worker = build_worker(recipe, _choices(path), World(torch.device(path.device)))
    weights = RandomWeights(recipe.model.shape(), recipe.model.init, seed=0)
    for part in worker.parts:
        part.master.copy_(weights.read(part.name))
        if part.weight.dim() == 1:  # Gains of 1 would hide a kernel that leaves them out.
            part.master.copy_(torch.linspace(0.5, 1.5, len(part.weight)))
    for action in worker.actions:
        action.on_loaded(0)
    work = _examples(joined=path.compile) if path.padded else _work(path.masked, path.workers)
    graph, losses, gradients, held_out = GraphedSteps(worker), [], {}, work.passes[0]
    if path.backs_off:
        _run_out_of_memory(worker, work)
        work = replace(work, passes=[one for batch in work.passes for one in _one_by_one(batch)])
    for step in range(1, _STEPS + 1):
        controls = StepSettings(step, lr=3e-3, weight_decay=0.1, float8=True, consensus=1.0)
        for action in worker.actions:
            action.before_forward(controls)
        if step == 1:
            worker.accumulate(work)
            gradients = {part.name: part.grad.to("cpu", copy=True) for part in worker.parts}
            worker.model.zero_grad()
        losses.append((graph if path.graphed else worker).learn(work, controls)[0].cpu())
        for action in worker.actions:
            action.after_update(controls)
    if graph.is_given_up:
        raise RuntimeError("a replayed step fails, or differs from the plain one")
    if path.workers == 1:  # Packed workers are validated as their mean, on the plain path.
        losses.append(_held_out_loss(worker, held_out))
    return torch.stack(losses), gradients


@torch.no_grad()
def _held_out_loss(worker: Worker, batch: MicroBatch) -> Tensor:
    """Without gradients a GPU takes other graphs, and another kernel for the loss."""
    on_cpu = worker.world.device.type == "cpu"
    with worker.model.ops.uncompiled() if on_cpu else nullcontext():
        total, count = worker.objective.held_out_pass(worker.model, batch, Means())
    return total.cpu()[0] / count


def _run_out_of_memory(worker: Worker, work: StepBatch) -> None:
    """In the middle of a backward pass, which leaves some of the gradients behind."""

    def ask_too_much(gradient: Tensor) -> None:
        gradient.new_empty(1 << 50)

    try:
        with next(worker.model.blocks[0].parameters()).register_hook(ask_too_much):
            worker.accumulate(work)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    worker.drop_passes()


def _one_by_one(batch: MicroBatch) -> list[MicroBatch]:
    documents, ids = batch.documents, batch.targets.ids.view_as(batch.tokens).numpy()
    return [
        MicroBatch(
            batch.tokens[[n]], None if documents is None else documents[[n]], Targets.of(row)
        )
        for n, row in enumerate(ids)
    ]


def _examples(*, joined: bool) -> StepBatch:
    random, rows = np.random.default_rng(0), []
    for length in _EXAMPLES:
        tokens = random.zipf(1.3, length + 1) % _VOCABULARY
        rows.append(
            Row(tokens[:-1], np.where(np.arange(length) < length // 3, IGNORED, tokens[1:]))
        )
    packing = Packing(_LENGTH, _SEQUENCES, fixed_size=joined, lengths=[_PADDED])
    passes = [*packing.passes([rows[:3]]), *packing.passes([rows[3:]])]
    count = sum(len(batch.targets.ids) for batch in passes)
    return StepBatch(passes, (1 / count,), count)


def _work(masked: tuple[bool, ...], workers: int) -> StepBatch:
    random, size = np.random.default_rng(0), (_SEQUENCES, _LENGTH)
    passes = []
    for is_masked in masked:
        tokens = random.zipf(1.3, size) % _VOCABULARY
        documents = torch.from_numpy((random.random(size) < 0.01).cumsum(axis=1))
        targets = Targets.of(np.roll(tokens, -1, axis=1), (1.0,) * workers)
        passes.append(
            MicroBatch(torch.from_numpy(tokens), documents if is_masked else None, targets)
        )
    count = len(passes) * _SEQUENCES * _LENGTH
    return StepBatch(passes, (workers / count,) * workers, count)
