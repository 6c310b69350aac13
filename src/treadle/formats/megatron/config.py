"""Finding a Megatron checkpoint, and its shape from the arguments that were saved with it."""

import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.architecture.families.config import Config
from treadle.architecture.families.megatron import (
    EMBEDDING,
    MegatronPlace,
    megatron_place,
    shape_values,
)
from treadle.architecture.parameters import ParameterSpec, stacked_size
from treadle.architecture.shape import Shape
from treadle.errors import InputError
from treadle.formats.description import Description, Place, check_tensors, checked_shape
from treadle.formats.hugging_face import config as hugging_face
from treadle.formats.megatron.index import METADATA, ChunkedTensor, read_index, reading
from treadle.formats.megatron.pickles import read_pickle

if TYPE_CHECKING:
    from treadle.model.weights import Weights

_LATEST, _COMMON = "latest_checkpointed_iteration.txt", "common.pt"
# Of a config.json: the departures from Llama that Megatron stores as Hugging Face does.
_OPTIONS = {"qkv_bias", "output_bias", "mlp_bias", "qk_norm", "rope_fraction"}


def find_checkpoint(folder: Path) -> Path | None:
    """The folder itself, or its latest iteration, if that is in the `torch_dist` format."""
    if (latest := folder / _LATEST).is_file():
        name = latest.read_text("utf-8-sig", errors="replace").strip()
        folder /= "release" if name == "release" else f"iter_{name:0>7}"
        if not folder.exists() and (other := max(latest.parent.glob("*/*.distcp"), default=None)):
            raise InputError(
                f"{latest} names {folder.name}, which is not there. Name an iteration's folder, "
                f"such as {other.parent}."
            )
    is_megatron = any((folder / name).is_file() for name in (_COMMON, "metadata.json"))
    if not is_megatron or not any(folder.glob("*.distcp")):
        return None
    if not (folder / METADATA).is_file():
        raise InputError(
            f"{folder} lacks the hidden file {METADATA}. Megatron had not finished saving, or a "
            "copy left it out."
        )
    return folder


def open_checkpoint(place: Place, folder: Path) -> tuple[Description, "MegatronFiles"]:
    tensors = read_index(folder)
    if EMBEDDING not in tensors:
        raise InputError(f"{folder} has no {EMBEDDING}, so it is not megatron-core's GPT model.")
    rows = tensors[EMBEDDING].size[0]  # With Megatron's padding, which its softmax includes.
    if arguments := _arguments(folder / _COMMON):
        args = Config(arguments, str(folder / _COMMON))
        shape = checked_shape(shape_values(args, rows), args.origin)
        model = Description(shape=shape, context=args.count("max_position_embeddings"))
    elif (place.folder / hugging_face.CONFIG).exists():
        model = hugging_face.describe(place)
        if others := sorted(model.shape.options().keys() - _OPTIONS):
            raise InputError(f"{place}: treadle reads no Megatron model with {', '.join(others)}.")
        rows = max(rows, model.shape.vocab_size)
        model = replace(model, shape=model.shape.model_copy(update={"vocab_size": rows}))
    else:
        raise InputError(
            f"{folder} was saved without Megatron-LM's arguments, and its tensors do not tell the "
            f"heads or the RoPE. Put the model's Hugging Face {hugging_face.CONFIG} into {place}."
        )
    return model, MegatronFiles(Place(folder), model.shape, tensors)


def find_tokenizer(folder: Path) -> Path | None:
    places = (folder, folder.parent) if (folder.parent / _LATEST).exists() else (folder,)
    files = (place / name for place in places for name in ("tokenizer.json", "tokenizer.model"))
    return next((path for path in files if path.is_file()), None)


def _arguments(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    with reading(path), zipfile.ZipFile(path) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        with archive.open(name) as file:
            arguments = read_pickle(file, path).get("args")
        return dict(arguments.state) if arguments else {}


@dataclass(frozen=True)
class MegatronFiles:
    place: Place
    shape: Shape
    tensors: Mapping[str, ChunkedTensor]

    def fused(self) -> dict[MegatronPlace, list[ParameterSpec]]:
        """The parameters at each place, in the order of their rows."""
        fused: dict[MegatronPlace, list[ParameterSpec]] = {}
        for spec in self.shape.table().values():
            fused.setdefault(megatron_place(spec, self.tensors), []).append(spec)
        return fused

    def fetch(self) -> list[Path]:
        expected = {
            at.key: (self.shape.layers,) * (at.layer is not None) + stacked_size(specs)
            for at, specs in self.fused().items()
        }
        check_tensors({key: each.size for key, each in self.tensors.items()}, expected, self.place)
        ends: dict[Path, int] = {}
        for chunk in (chunk for tensor in self.tensors.values() for chunk in tensor.chunks):
            ends[chunk.file] = max(ends.get(chunk.file, 0), chunk.start + chunk.length)
        for file, end in ends.items():
            if not file.is_file() or file.stat().st_size < end:
                raise InputError(f"{file} is missing or cut short. Copy or download it again.")
        return sorted(ends)

    def open(self) -> "Weights":
        from treadle.formats.megatron.reader import MegatronWeights

        self.fetch()
        return MegatronWeights(self.shape, self.tensors, self.fused())
