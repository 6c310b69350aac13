"""What a run remembers besides its tensors."""

from dataclasses import dataclass, field, fields
from typing import Any, Self


@dataclass
class RunState:
    step: int = 0
    first_step: int = 1
    """The first step that this run took itself. It is later than 1 with `model.carry.step`."""
    tokens: int = 0
    row_offset: int = 0
    """Step s reads the stream from row `row_offset + (s - 1) * batch_size`."""
    train_seconds: float = 0.0
    skipped_steps: int = 0
    bad_steps_in_a_row: int = 0
    initial_val_loss: float | None = None
    val_set: int = 1
    """Counts the sets of rows that the periodic validation has had."""
    best: list[list[Any]] = field(default_factory=list)
    """[validation loss, step] of the best checkpoints, the lowest loss first."""

    @classmethod
    def from_manifest(cls, manifest: dict[str, Any]) -> Self:
        return cls(**{key.name: manifest[key.name] for key in fields(cls) if key.name in manifest})
