"""Reading Hugging Face's safetensors files, one tensor or slice at a time."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from treadle.architecture.families.family import Family
from treadle.architecture.families.llama import is_rotary_table
from treadle.architecture.families.multimodal import Multimodal
from treadle.architecture.families.storage import Stacking
from treadle.architecture.parameters import ParameterSpec
from treadle.architecture.shape import Shape
from treadle.errors import InputError
from treadle.files import read_json
from treadle.formats.description import Place, check_tensors
from treadle.formats.hugging_face.config import family_at
from treadle.formats.hugging_face.mxfp4 import BLOCKS, SCALES, PackedTensor, packed_sizes

if TYPE_CHECKING:
    from torch import Tensor

    from treadle.model.weights import Region, Weights

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    key: str
    size: tuple[int, ...]
    first_row: int = 0
    """Where it begins, if the file stacks it with others."""

    def read(self, region: "Region" = ()) -> "Tensor":
        rows = region[0] if region else slice(0, self.size[0])
        rows = slice(self.first_row + rows.start, self.first_row + min(rows.stop, self.size[0]))
        # Opened for each read, so that the pages of tensors already read do not stay mapped.
        with safe_open(self.file, framework="pt") as file:
            tensor: Tensor = file.get_slice(self.key)[rows, *region[1:]]
        return tensor.clone()


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    """The tensors of one safetensors file, from its header."""
    tensors = {}
    try:
        with safe_open(path, framework="numpy") as file:
            for key in file.keys():  # noqa: SIM118
                entry = file.get_slice(key)
                is_packed = entry.get_dtype() == "U8" and key.endswith((BLOCKS, SCALES))
                if entry.get_dtype() not in _FLOAT_TYPES and not is_packed:
                    raise InputError(
                        f"{path}: the tensor {key} has the type {entry.get_dtype()}. treadle reads "
                        "only unquantized weights, so name the model that this one was made from."
                    )
                tensors[key] = StoredTensor(path, key, tuple(entry.get_shape()))
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"Cannot read {path} ({error}). Copy or download it again; a clone made without "
            "Git LFS holds only pointers to the weights."
        ) from error
    return tensors


@dataclass(frozen=True)
class _StoredExperts:
    """A parameter of all experts. `tensors` has one for each, or one that holds them all."""

    spec: ParameterSpec
    stacking: Stacking
    tensors: list[StoredTensor | PackedTensor]

    def read(self, region: "Region" = ()) -> "Tensor":
        import torch

        if self.stacking.expert is None:
            whole = self.tensors[0].read(region[:1])
        else:
            own = [tensor.read() for tensor in self.tensors[region[0] if region else slice(None)]]
            whole = torch.stack(own) if own else torch.empty(0, *self.stacking.size)
        if self.stacking.is_interleaved:
            whole = whole.movedim(-1, 1)
        return whole[:, self.stacking.rows_of(self.spec)][:, *region[1:]].contiguous()


@dataclass(frozen=True)
class _SafetensorsWeights:
    tensors: dict[str, StoredTensor | _StoredExperts]

    def read(self, name: str, region: "Region" = ()) -> "Tensor":
        return self.tensors[name].read(region)


@dataclass(frozen=True)
class HuggingFaceFiles:
    place: Place
    shape: Shape

    @cached_property
    def _kind(self) -> tuple[Family, Multimodal | None]:
        return family_at(self.place)

    @property
    def _family(self) -> Family:
        return self._kind[0]

    def fetch(self) -> list[Path]:
        return sorted({tensor.file for tensor in self._tensors().values()})

    def open(self) -> "Weights":
        tensors = self._tensors()
        for name in self._family.zero_tensors(self.shape).keys() & tensors.keys():
            if tensors[name].read().any():
                raise InputError(
                    f"{self.place}: {name} is not zero, as it was when treadle wrote it. If it has "
                    'been trained since, add "output_bias": true to `treadle` in config.json.'
                )
        embedding, head = self.shape.vocabulary_tables()[0].name, self.shape.head().name
        two_copies = self.shape.tie_embeddings and head in tensors
        if two_copies and not tensors[head].read().equal(tensors[embedding].read()):
            raise InputError(
                f"{self.place} ties the head to the embedding, yet holds an {head} that differs. "
                "If that is the trained head, set tie_word_embeddings to false in config.json."
            )
        plain, experts = {}, dict[str, _StoredExperts]()
        for name, stacking in self._family.stackings(self.shape).items():
            for spec in stacking.specs:
                if spec.is_per_expert:
                    stored = experts.setdefault(spec.name, _StoredExperts(spec, stacking, []))
                    stored.tensors.append(
                        tensors.get(name)
                        or PackedTensor(tensors[name + BLOCKS], tensors[name + SCALES])
                    )
                else:
                    row = stacking.rows_of(spec).start
                    plain[spec.name] = replace(tensors[name], size=spec.size, first_row=row)
        return _SafetensorsWeights({**plain, **experts})

    def _tensors(self) -> dict[str, StoredTensor]:
        tensors: dict[str, StoredTensor] = {}
        for path in self._files():
            tensors |= list_tensors(path)
        if release := self._kind[1]:
            tensors = {text: t for name, t in tensors.items() if (text := release.text_name(name))}
        embedding, head = self.shape.vocabulary_tables()[0].name, self.shape.head().name
        if self.shape.tie_embeddings and head in tensors:
            tensors.setdefault(embedding, tensors[head])
        expected = {name: each.size for name, each in self._family.stackings(self.shape).items()}
        for name in [n for n, size in expected.items() if n + BLOCKS in tensors and len(size) == 3]:
            expected |= packed_sizes(name, expected.pop(name))
        optional = {head: expected[embedding]} | self._family.zero_tensors(self.shape)
        expected |= {name: size for name, size in optional.items() if name in tensors}
        found = {n: t.size for n, t in tensors.items() if not is_rotary_table(n)}
        check_tensors(found, expected, self.place)
        return tensors

    def _files(self) -> list[Path]:
        folder = self.place.folder
        self.place.download(SINGLE_FILE, INDEX_FILE)
        if (folder / SINGLE_FILE).exists():
            return [folder / SINGLE_FILE]
        if not (folder / INDEX_FILE).exists():
            raise InputError(
                f"{self.place} has neither {SINGLE_FILE} nor {INDEX_FILE}. treadle does not read "
                "pickled pytorch_model.bin files: load such a model in transformers and write it "
                "again with save_pretrained."
            )
        weight_map = read_json(folder / INDEX_FILE).get("weight_map")
        if not isinstance(weight_map, dict) or not all(
            isinstance(name, str) and name == Path(name).name for name in weight_map.values()
        ):
            raise InputError(
                f"{self.place}/{INDEX_FILE}: weight_map must give each tensor the name of a file "
                "in the same folder."
            )
        names = sorted(set(weight_map.values()))
        self.place.download(*names)
        return [folder / name for name in names]
