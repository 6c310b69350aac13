"""What a checkpoint holds besides its tensors, and the JSON file that it is kept in.

A field that is added needs a default: the value that checkpoints without it stand for.
"""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import TypeAdapter, ValidationError

from treadle.errors import CheckpointError, InputError
from treadle.files import NewerFormatError, read_manifest, seal, to_json

CHECKPOINT_FORMAT = 1
MANIFEST = "manifest.json"
BASE = "the base model"
"""Its name among a run's fingerprints."""


class Ranked(NamedTuple):
    """A step with its validation loss."""

    loss: float
    step: int


@dataclass
class RunState:
    """The part of a manifest that changes as a run goes on."""

    step: int = 0
    first_step: int = 1
    """The first step that this run took itself. It is later than 1 with `model.carry.step`."""
    tokens: int = 0
    row_offset: int = 0
    """The row of the stream that step 1 reads first, or would have: see `Stages.rows`."""
    train_seconds: float = 0.0
    skipped_steps: int = 0
    bad_steps_in_a_row: int = 0
    initial_val_loss: float | None = None
    initial_val_metrics: dict[str, float] = field(default_factory=dict)
    val_set: int = 1
    """Counts the sets of rows that the periodic validation has had."""
    best: list[Ranked] = field(default_factory=list)
    """The best checkpoints, the lowest loss first."""
    hook_states: dict[str, str] = field(default_factory=dict)
    """Each hook's `state_dict` as JSON text, in which an infinite number survives."""
    ended_by: str | None = None
    """The reason that a hook gave for finishing the run at this step."""


@dataclass(frozen=True)
class StoredFile:
    bytes: int
    sha256: str


class StoredSlice(NamedTuple):
    """A box of a tensor, in the file of the rank that wrote it."""

    rank: int
    starts: tuple[int, ...]
    lengths: tuple[int, ...]


@dataclass(frozen=True)
class StoredTensor:
    size: tuple[int, ...]
    slices: list[StoredSlice]


@dataclass(frozen=True)
class FrozenBase:
    """The model whose weights a LoRA checkpoint leaves out."""

    name: str
    revision: str | None
    from_run: str | None
    """A local model's path from the run's folder, for when the two move together."""
    sha256: str
    """Of every byte of its weights' files."""
    new_ids: tuple[int, int]
    """The range of the tokens whose rows were drawn anew."""


@dataclass(frozen=True, kw_only=True)
class Manifest:
    state: RunState
    """In the file, its fields stand beside the others."""
    steps: int
    """The length of the run."""
    recipe: dict[str, Any]
    """With every default resolved."""
    fingerprints: dict[str, str]
    """Of the tokenizer, the data and the base model, by the names that messages give them."""
    checks: dict[str, str] = field(default_factory=dict)
    """Further hashes of the data, which are no part of the run's identity."""
    traits: dict[str, Any]
    """What `model/` says beyond the shape."""
    stream: dict[str, Any]
    """The order of the rows, as `Stream.state` gives it."""
    choices: dict[str, Any]
    """The hardware, and the layout and kernels that were chosen for it."""
    base: FrozenBase | None = None
    """None where the checkpoint holds all weights."""
    files: dict[str, StoredFile] = field(default_factory=dict)
    """By their paths in the checkpoint. The writer fills in this and `tensors`."""
    tensors: dict[str, StoredTensor] = field(default_factory=dict)

    @classmethod
    def read(cls, checkpoint: Path) -> Self:
        damaged = f"The checkpoint {checkpoint} is damaged"
        try:
            stored = read_manifest(checkpoint / MANIFEST, CHECKPOINT_FORMAT)
        except NewerFormatError:
            raise
        except InputError as error:
            raise CheckpointError(f"{damaged}: {error}") from error
        if seal(stored) != stored:
            raise CheckpointError(f"{damaged}: {MANIFEST} fails its checksum.")
        try:
            return TypeAdapter(cls).validate_python(stored | {"state": stored})
        except ValidationError as error:
            key = error.errors()[0]["loc"][0]
            raise CheckpointError(f"{damaged}: {MANIFEST} has no valid '{key}'.") from error

    def write(self, checkpoint: Path) -> None:
        fields = asdict(self)
        stored = {"format_version": CHECKPOINT_FORMAT, **fields.pop("state"), **fields}
        (checkpoint / MANIFEST).write_text(to_json(seal(json.loads(to_json(stored)))), "utf-8")
