"""The seam at which logs, evaluations, checkpoints and users' code attach to the loop."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from treadle.architecture.shape import Shape
from treadle.recipe.schema import Recipe
from treadle.run_folder import Result, RunFolder

if TYPE_CHECKING:
    from torch import Tensor, nn


@dataclass(frozen=True)
class RunInfo:
    """The facts of a run that hold from its start to its end."""

    recipe: Recipe
    """With every default resolved."""
    folder: RunFolder
    shape: Shape
    steps: int
    start_step: int
    """The updates made before this process started."""
    rank: int
    world_size: int
    device: str
    """As torch names it: `cpu`, `mps`, `cuda:0`."""
    precision: str
    model: "nn.Module"
    """The one that is trained. Where it is sharded, its parameters are DTensors."""


@dataclass
class StepReport:
    """One update. Reading a tensor's value makes the host wait for the device.

    Between their exchanges, independent workers know only those on their own rank.
    """

    step: int
    """The first update is step 1."""
    tokens: int
    """Tokens read since step 0, over all ranks, without padding."""
    lr: float
    loss: "Tensor"
    """The mean over the whole batch."""
    grad_norm: "Tensor"
    """Before clipping. If it is not finite, the update was skipped."""
    seconds: float
    """The host's time for the step, with the wait for rows and without hooks."""
    data_seconds: float
    """The wait for rows."""
    is_last: bool
    """The run ends, or stops, after this step."""
    metrics: dict[str, float] = field(default_factory=dict)
    """What hooks add here goes into this step's line of `metrics.jsonl`, and makes it have one."""
    stop_reason: str | None = None
    """Set it, on any rank, to finish the run with this step, or the workers' next exchange."""


class Hook:
    """Override what you need. Hooks run on every rank."""

    plugin_kind: ClassVar[str] = "hook"

    def on_start(self, run: RunInfo) -> None:
        """Before this process's first step."""

    def on_step(self, report: StepReport) -> None:
        """After each update."""

    def on_checkpoint(self, step: int, path: Path) -> None:
        """Once a checkpoint is complete on disk, which may be some steps after `step`."""

    def on_end(self, result: Result) -> None:
        """After the last checkpoint and `model/` are written, however the run ended."""

    def state_dict(self) -> dict[str, Any]:
        """What checkpoints keep: numbers, texts, lists and dicts. That of rank 0 counts."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """After `on_start`, when a run resumes."""


class Sink(Protocol):
    """A further reader of the lines of `metrics.jsonl`. Only rank 0 has sinks."""

    def write(self, record: dict[str, Any]) -> None: ...

    def close(self) -> None: ...
