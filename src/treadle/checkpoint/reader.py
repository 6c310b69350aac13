"""Reading a checkpoint: safetensors files, and a manifest that says which slice lies where.

A tensor's key is `WORKER/ROLE/NAME`. The role `weights` is what the model computes with, and
the others belong to the optimizer or the exchange. What all workers share is worker 0's.
Nothing here imports torch until a tensor is read.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from treadle.architecture.families import with_first_editions_window
from treadle.architecture.shape import Shape
from treadle.checkpoint.manifest import MANIFEST, Manifest
from treadle.console import warn
from treadle.errors import CheckpointError
from treadle.files import file_sha256, remove_folder
from treadle.model.weights import AVERAGE, WEIGHTS
from treadle.recipe.schema import Recipe

if TYPE_CHECKING:
    from torch import Tensor

    from treadle.model.weights import Region, Weights


def tensor_key(worker: int, role: str, name: str) -> str:
    return f"{worker}/{role}/{name}"


def is_checkpoint(path: Path) -> bool:
    return (path / MANIFEST).is_file() and (path / "recipe.yaml").is_file()


def open_checkpoint(path: Path) -> "StoredCheckpoint":
    return StoredCheckpoint(path, Manifest.read(path))


def delete_checkpoint(path: Path, announce: Callable[[], None] = lambda: None) -> None:
    """A link, or a folder to which someone has added files, is theirs now, and stays.

    Otherwise `announce` is called first. Failing to make room is no reason to end a run.
    """
    if path.is_symlink() or not path.exists():
        return
    try:
        written = {MANIFEST, *open_checkpoint(path).manifest.files}
        names = (
            file.relative_to(path).as_posix() for file in path.rglob("[!.]*") if file.is_file()
        )
        if written.issuperset(names):
            announce()
            remove_folder(path)
    except (CheckpointError, OSError) as error:
        warn(f"{path} was not deleted: {error}")


@dataclass(frozen=True)
class StoredCheckpoint:
    path: Path
    manifest: Manifest

    @property
    def step(self) -> int:
        return self.manifest.state.step

    @cached_property
    def recipe(self) -> Recipe:
        return Recipe.from_dict(self.manifest.recipe, origin=str(self.path / MANIFEST))

    @cached_property
    def shape(self) -> Shape:
        return with_first_editions_window(self.recipe.model.shape(), self.manifest.traits)

    @property
    def workers(self) -> int:
        return self.recipe.workers

    @property
    def levels(self) -> int | None:
        """The number of levels, if the weights were quantized by this step."""
        quantize = self.recipe.quantize
        return quantize.levels if quantize and self.step >= quantize.start_step else None

    @property
    def traits(self) -> dict[str, Any]:
        """What `model/` says beyond the shape: its context, stop ids, levels and so on."""
        traits = {k: v for k, v in self.manifest.traits.items() if k != "sliding_window"}
        return {**traits, "stop_ids": tuple(traits["stop_ids"]), "levels": self.levels}

    def verify(self, part: int = 0, parts: int = 1) -> None:
        """Check every file's checksum, or one rank's part of the files."""
        for name, expected in sorted(self.manifest.files.items())[part::parts]:
            file = self.path / name
            if not file.is_file():
                raise CheckpointError(f"The checkpoint {self.path} is damaged: {name} is missing.")
            if file.stat().st_size != expected.bytes or file_sha256(file) != expected.sha256:
                raise CheckpointError(
                    f"The checkpoint {self.path} is damaged: {name} fails its checksum."
                )

    def has(self, key: str) -> bool:
        return key in self.manifest.tensors

    def read(self, key: str, region: "Region" = ()) -> "Tensor":
        """A box of a tensor, put together from whichever stored slices overlap it."""
        import torch

        entry = self.manifest.tensors[key]
        wanted = [*region, *(slice(0, size) for size in entry.size[len(region) :])]
        result = torch.empty([side.stop - side.start for side in wanted])
        for file_number, starts, sizes in entry.slices:
            overlap = [
                (max(side.start, start), min(side.stop, start + size))
                for side, start, size in zip(wanted, starts, sizes, strict=True)
            ]
            if all(start < stop for start, stop in overlap):
                inside_result = _relative(overlap, [side.start for side in wanted])
                result[inside_result] = self._read_slice(
                    file_number, key, _relative(overlap, starts)
                )
        return result

    def _read_slice(self, file_number: int, key: str, region: "Region") -> "Tensor":
        path = self.path / tensor_file(file_number)
        try:
            with safe_open(path, framework="pt") as file:
                part: Tensor = file.get_slice(key)[region] if region else file.get_tensor(key)
                return part
        except (SafetensorError, OSError) as error:
            raise CheckpointError(f"The checkpoint {self.path} is damaged: {error}") from error

    def model_weights(self) -> "Weights":
        """With steps and workers averaged. For LoRA, see `lora.py`."""
        assert self.recipe.lora is None
        return _ModelWeights(self)


def tensor_file(rank: int) -> str:
    return f"rank-{rank:05}.safetensors"


def _relative(box: list[tuple[int, int]], origin: Sequence[int]) -> "Region":
    return tuple(slice(a - at, b - at) for (a, b), at in zip(box, origin, strict=True))


@dataclass(frozen=True)
class _ModelWeights:
    checkpoint: StoredCheckpoint

    def read(self, name: str, region: "Region" = ()) -> "Tensor":
        stored = self.checkpoint
        role = AVERAGE if stored.recipe.train.average else WEIGHTS
        total = stored.read(tensor_key(0, role, name), region)
        for worker in range(1, stored.workers):
            total += stored.read(tensor_key(worker, role, name), region)
        return total.div_(stored.workers)
