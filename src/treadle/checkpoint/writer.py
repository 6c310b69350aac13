"""Writing one checkpoint.

Each rank writes one safetensors file into a scratch folder. Once all have succeeded, rank 0
adds the manifest and renames the folder, so a checkpoint exists whole or not at all.
"""

import math
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor

from treadle.checkpoint.manifest import Manifest, StoredFile, StoredSlice, StoredTensor
from treadle.checkpoint.reader import tensor_file, tensor_key
from treadle.errors import CheckpointError
from treadle.files import file_sha256, partial_folder, publish_folder, sync
from treadle.parallel.slices import ParameterSlice
from treadle.parallel.world import World
from treadle.transforms.frozen import nf4_size

T = TypeVar("T")


@dataclass(frozen=True)
class Piece:
    key: str
    values: Tensor
    size: tuple[int, ...]
    starts: tuple[int, ...]


@dataclass(frozen=True)
class _Written:
    """What the manifest needs to know of one rank's file."""

    files: dict[str, StoredFile]
    slices: list[tuple[str, tuple[int, ...], tuple[int, ...], tuple[int, ...]]]


def pieces_of(parts: Sequence[ParameterSlice]) -> list[Piece]:
    """What this rank must write. Over all ranks, each value appears once.

    The ranks that hold the same values deal them out alike: the largest left to the least loaded.
    """
    held = []
    for part in parts:
        for role, values in (part.tensors() | ({} if part.worker else part.shared)).items():
            key = tensor_key(part.worker, role, part.name)
            if values.dim() and values.numel():
                size = part.size if values.is_floating_point() else nf4_size(part.size)
                held.append((part, Piece(key, values, size, part.starts)))
            elif not values.dim() and not any(part.starts):
                held.append((part, Piece(key, values, (), ())))
    loads: dict[int, list[int]] = {}
    mine = []
    for part, piece in sorted(held, key=lambda pair: (-pair[1].values.numel(), pair[1].key)):
        load = loads.setdefault(part.copies, [0] * part.copies)
        writer = load.index(min(load))
        load[writer] += piece.values.numel()
        if writer == part.copy:
            mine.append(piece)
    return mine


def write_checkpoint(
    path: Path,
    pieces: list[Piece],
    manifest: Manifest,
    add_files: Callable[[Path], None],
    world: World,
) -> None:
    """Call it on all ranks. If any fails, all raise an error that names it."""
    scratch = partial_folder(path)

    def prepare() -> None:
        if world.is_main:
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir(parents=True)
            add_files(scratch)

    def publish() -> None:
        if world.is_main:
            _write_manifest(scratch, manifest, by_rank)
            publish_folder(scratch, path)

    _together(prepare, path, world)
    mine = _together(lambda: _write(scratch / tensor_file(world.rank), pieces), path, world)
    by_rank = [mine] * world.size
    if world.size > 1:
        dist.gather_object(mine, by_rank if world.is_main else None, dst=0, group=world.saving)
    _together(publish, path, world)


def _together(work: Callable[[], T], path: Path, world: World) -> T:
    """Only the work counts as busy, so that the watchdog still sees a wait for a stuck rank."""
    cause = None
    try:
        with world.busy():
            result = work()
    except Exception as error:
        cause = error
    failures = [cause and (str(cause) or repr(cause))] * world.size
    if world.size > 1:
        dist.all_gather_object(failures, failures[0], group=world.saving)
    for rank, failure in enumerate(failures):
        if failure:
            if world.is_main:
                shutil.rmtree(partial_folder(path), ignore_errors=True)
            where = f" on rank {rank}" if world.size > 1 else ""
            raise CheckpointError(
                f"Cannot write the checkpoint {path}{where}: {failure}. Earlier checkpoints are "
                "intact, and the same command resumes from the newest."
            ) from cause
    return result


def _write(file: Path, pieces: list[Piece]) -> _Written:
    if not pieces:
        return _Written({}, [])
    save_file({piece.key: piece.values for piece in pieces}, file)
    file.chmod(file.parent.stat().st_mode & 0o666)  # safetensors ignores the umask.
    sync(file)
    slices = [(p.key, p.size, p.starts, tuple(p.values.shape)) for p in pieces]
    return _Written({file.name: _describe(file)}, slices)


def _describe(file: Path) -> StoredFile:
    return StoredFile(file.stat().st_size, file_sha256(file))


def _write_manifest(scratch: Path, manifest: Manifest, by_rank: list[_Written]) -> None:
    files: dict[str, StoredFile] = {}
    index: dict[str, StoredTensor] = {}
    for rank, written in enumerate(by_rank):
        files |= written.files
        for key, size, starts, lengths in written.slices:
            entry = index.setdefault(key, StoredTensor(size, []))
            entry.slices.append(StoredSlice(rank, starts, lengths))
    for key, entry in index.items():
        if sum(math.prod(held.lengths) for held in entry.slices) != math.prod(entry.size):
            raise ValueError(f"the ranks' slices do not make up {key}")
    for file in sorted(scratch.rglob("*")):
        if file.is_file() and (name := file.relative_to(scratch).as_posix()) not in files:
            files[name] = _describe(file)
    replace(manifest, files=files, tensors=index).write(scratch)
