"""Writing one checkpoint through PyTorch's distributed checkpoint, without its pickled files.

Each rank writes one safetensors file into a scratch folder. Once all have succeeded, rank 0
adds the manifest and renames the folder, so a checkpoint exists whole or not at all.
"""

import json
import math
import shutil
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from treadle.errors import CheckpointError
from treadle.files import file_sha256, partial_folder, publish_folder, sync, to_json
from treadle.model.checkpoint_files import MANIFEST, seal, tensor_file, tensor_key
from treadle.model.parts import Part
from treadle.parallel.world import World


@dataclass(frozen=True)
class Piece:
    key: str
    values: Tensor
    size: tuple[int, ...]
    starts: tuple[int, ...]


def pieces_of(parts: Sequence[Part]) -> list[Piece]:
    """What this rank must write. Over all ranks, each value appears once."""
    pieces = []
    for part in parts:
        for role, values in part.tensors().items() if part.is_first_copy else ():
            key = tensor_key(part.worker, role, part.name)
            if values.dim() and values.numel():
                pieces.append(Piece(key, values, part.size, part.starts))
            elif not values.dim() and not any(part.starts):
                pieces.append(Piece(key, values, (), ()))
    return pieces


def write_checkpoint(
    path: Path,
    pieces: list[Piece],
    manifest: dict[str, Any],
    add_files: Callable[[Path], None],
    world: World,
) -> None:
    """Call it on all ranks. If any fails, all raise an error that names it."""
    storage = _Storage(path, pieces, manifest, add_files, world.rank)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            dcp.save(
                {},
                storage_writer=storage,
                planner=_Planner(pieces),
                process_group=world.saving,
                no_dist=world.size == 1,
            )
    except dcp.CheckpointException as error:
        if world.is_main:
            shutil.rmtree(partial_folder(path), ignore_errors=True)
        rank, (cause, _) = min(error.failures.items())
        where = f" on rank {rank}" if world.size > 1 else ""
        raise CheckpointError(
            f"Cannot write the checkpoint {path}{where}: {cause}. Earlier checkpoints are intact, "
            "and the same command resumes from the newest."
        ) from cause


class _Planner(dcp.SavePlanner):
    """Collects on rank 0 which slices each rank holds."""

    def __init__(self, pieces: list[Piece]) -> None:
        self._pieces = {piece.key: piece for piece in pieces}

    def set_up_planner(
        self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False
    ) -> None:
        pass

    def create_local_plan(self) -> dcp.SavePlan:
        held = [(p.key, p.size, p.starts, tuple(p.values.shape)) for p in self._pieces.values()]
        return dcp.SavePlan([], planner_data=held)

    def create_global_plan(
        self, all_plans: list[dcp.SavePlan]
    ) -> tuple[list[dcp.SavePlan], Metadata]:
        index: dict[str, Any] = {}
        for rank, plan in enumerate(all_plans):
            for key, size, starts, lengths in plan.planner_data:
                entry = index.setdefault(key, {"size": size, "slices": []})
                entry["slices"].append([rank, starts, lengths])
        for key, entry in index.items():
            if sum(math.prod(held[2]) for held in entry["slices"]) != math.prod(entry["size"]):
                raise ValueError(f"the ranks' slices do not make up {key}")
        return [dcp.SavePlan([]) for _ in all_plans], Metadata({}, planner_data=index)

    def finish_plan(self, new_plan: dcp.SavePlan) -> dcp.SavePlan:
        return new_plan

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor:
        return self._pieces[write_item.index.fqn].values


@dataclass
class _Storage(dcp.StorageWriter):
    path: Path
    pieces: list[Piece]
    manifest: dict[str, Any]
    add_files: Callable[[Path], None]
    rank: int

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        scratch = partial_folder(self.path)
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
        self.add_files(scratch)
        return plans

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        results = []
        if self.pieces:
            file = partial_folder(self.path) / tensor_file(self.rank)
            save_file({piece.key: piece.values for piece in self.pieces}, file)
            sync(file)
            results.append(
                WriteResult(MetadataIndex(file.name), file.stat().st_size, file_sha256(file))
            )
        written: Future[list[WriteResult]] = Future()
        written.set_result(results)
        return written

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        scratch = partial_folder(self.path)
        files = {
            result.index.fqn: {"bytes": result.size_in_bytes, "sha256": result.storage_data}
            for of_rank in results
            for result in of_rank
        }
        for file in sorted(scratch.rglob("*")):
            if file.is_file() and (name := file.relative_to(scratch).as_posix()) not in files:
                files[name] = {"bytes": file.stat().st_size, "sha256": file_sha256(file)}
        manifest = self.manifest | {"files": files, "tensors": metadata.planner_data}
        (scratch / MANIFEST).write_text(to_json(seal(json.loads(to_json(manifest)))), "utf-8")
        publish_folder(scratch, self.path)

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return True
