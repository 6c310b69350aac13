"""A base model with a PEFT adapter, which is merged in as each tensor is read."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.architecture.families.family import Family
from treadle.architecture.parameters import ParameterSpec, stacked_size
from treadle.architecture.shape import Shape
from treadle.errors import InputError
from treadle.formats.description import Place, WeightFiles
from treadle.formats.hugging_face.reader import StoredTensor, list_tensors
from treadle.formats.peft.config import (
    CONFIG,
    INNER,
    MERGE_FIRST,
    OUTER,
    PREFIX,
    ROWS,
    WEIGHTS,
    AdapterConfig,
)

if TYPE_CHECKING:
    from torch import Tensor

    from treadle.model.weights import Region, Weights

_WRAPPER = re.compile(r"(\.token_adapter)?\.base_layer")
_COPY = re.compile(r"\.(modules_to_save|original_module)\.")
"""Of a resized embedding. PEFT writes these, and does not read them."""


@dataclass
class _Change:
    """What an adapter does to one parameter, in this order."""

    whole: StoredTensor | None = None
    factors: tuple[StoredTensor, StoredTensor] | None = None
    """The outer and the inner one; for an embedding, their transposes."""
    scale: float = 1.0
    rows: StoredTensor | None = None
    ids: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class AdapterFiles:
    place: Place
    base: WeightFiles
    base_shape: Shape
    shape: Shape
    """An adapter may grow the vocabulary, and part a tied head from its embedding."""
    changes: dict[str, _Change]

    def fetch(self) -> list[Path]:
        return [*self.base.fetch(), self.place.folder / WEIGHTS, self.place.folder / CONFIG]

    def open(self) -> "Weights":
        return _Adapted(self, self.base.open())


def open_adapter(
    place: Place, config: AdapterConfig, base: WeightFiles, base_shape: Shape, family: Family
) -> AdapterFiles:
    """Each of its tensors is checked to have a place in the base model, and that place's size."""
    tensors = _tensors(place)
    embedding, head = base_shape.vocabulary_tables()[0], base_shape.head()
    rows = max([base_shape.vocab_size, *(i + 1 for i in config.token_ids(embedding.path))])
    if (whole := tensors.get(embedding.name)) and whole.size:
        rows = whole.size[0]
    shape = base_shape.model_copy(update={"vocab_size": rows, "tie_embeddings": False})
    changes: dict[str, _Change] = {}
    for name, specs in family.tensors(shape).items():
        changes |= _take_changes(place, config, tensors, name, specs)
    if tensors:
        raise InputError(
            f"{place} holds the tensor {next(iter(tensors))}, which treadle cannot apply to its "
            f"base model. {MERGE_FIRST}"
        )
    if base_shape.tie_embeddings:
        of_embedding, of_head = changes[embedding.name], changes[head.name]
        if config.ensure_weight_tying and (of_embedding.factors or of_head.factors):
            raise InputError(f"{place} ties the factors of embedding and head. {MERGE_FIRST}")
        if not of_head.rows:
            of_head.rows, of_head.ids = of_embedding.rows, of_embedding.ids
        if config.ensure_weight_tying or rows != base_shape.vocab_size:
            of_head.whole = of_head.whole or of_embedding.whole
        shape = shape.model_copy(update={"tie_embeddings": of_head == of_embedding})
    for table in shape.vocabulary_tables():
        change, new = changes[table.name], range(base_shape.vocab_size, rows)
        if not change.whole and (len(new) > len(change.ids) or not set(new) <= set(change.ids)):
            raise InputError(f"{place} has more tokens than its base, but lacks rows for some.")
    return AdapterFiles(place, base, base_shape, shape, changes)


def _tensors(place: Place) -> dict[str, StoredTensor]:
    place.download(WEIGHTS)
    if not (place.folder / WEIGHTS).exists():
        raise InputError(
            f"{place} has no {WEIGHTS}. treadle does not read a pickled adapter_model.bin: load "
            "it in PEFT, and write it again with save_pretrained."
        )
    return {
        _WRAPPER.sub("", key.removeprefix(PREFIX)): tensor
        for key, tensor in list_tensors(place.folder / WEIGHTS).items()
        if not _COPY.search(key)
    }


def _take_changes(
    place: Place,
    config: AdapterConfig,
    tensors: dict[str, StoredTensor],
    name: str,
    specs: list[ParameterSpec],
) -> Iterator[tuple[str, _Change]]:
    """Those to the parameters that the base's files stack under `name`."""
    module, size = name.rpartition(".")[0], stacked_size(specs)

    def take(key: str, *expected: int) -> StoredTensor:
        if (found := tensors.pop(key, None)) is None or found.size != expected:
            raise InputError(
                f"{place} needs a tensor {key} of size {list(expected)}, and has "
                f"{list(found.size) if found else 'none'}. It may belong to another base model."
            )
        return found

    change = _Change(take(name, *size) if name in tensors else None)
    if len(size) == 2:
        (outputs, inputs), rank = size, config.rank(module)
        if rank > 0 and f"{module}.{INNER}" in tensors:
            outer = take(f"{module}.{OUTER}", outputs, rank)
            change.factors = outer, take(f"{module}.{INNER}", rank, inputs)
        if rank > 0 and specs[0].kind == "embedding" and f"{module}.lora_embedding_A" in tensors:
            outer = take(f"{module}.lora_embedding_A", rank, outputs)
            change.factors = outer, take(f"{module}.lora_embedding_B", inputs, rank)
        if change.factors:
            change.scale = config.scale(module)
        if specs[0].layer is None and f"{module}.{ROWS}" in tensors:
            change.ids = config.token_ids(module)
            change.rows = take(f"{module}.{ROWS}", len(change.ids), inputs)
    row = 0
    for spec in specs:
        own = replace(change)
        if change.whole:
            own.whole = replace(change.whole, size=spec.size, first_row=row)
        if change.factors and len(specs) > 1:
            outer, inner = change.factors
            own.factors = replace(outer, size=(spec.size[0], outer.size[1]), first_row=row), inner
        yield spec.name, own
        row += spec.size[0]


@dataclass(frozen=True)
class _Adapted:
    adapter: AdapterFiles
    base: "Weights"

    def read(self, name: str, region: "Region" = ()) -> "Tensor":
        change, spec = self.adapter.changes[name], self.adapter.shape.table()[name]
        rows = region[0] if region else slice(0, spec.size[0])
        values = change.whole.read((rows,)) if change.whole else self._of_base(spec, rows)
        if change.factors:
            outer, inner = (factor.read().float() for factor in change.factors)
            if spec.kind == "embedding":
                outer, inner = outer.T, inner.T
            values = values.float().addmm_(outer[rows], inner, alpha=change.scale)
        if change.rows:
            values = values.float()
            for id_, row in zip(change.ids, change.rows.read(), strict=True):
                if rows.start <= id_ < rows.stop:
                    values[id_ - rows.start] = row
        return values[:, *region[1:]]

    def _of_base(self, spec: ParameterSpec, rows: slice) -> "Tensor":
        """With zeros for the tokens that it lacks."""
        import torch

        if spec.kind not in ("embedding", "head"):
            return self.base.read(spec.name, (rows,))
        shape = self.adapter.base_shape
        name = shape.vocabulary_tables()[0].name if shape.tie_embeddings else spec.name
        if rows.stop <= shape.vocab_size:
            return self.base.read(name, (rows,))
        values = torch.zeros(rows.stop - rows.start, spec.size[1])
        if rows.start < shape.vocab_size:
            known = self.base.read(name, (slice(rows.start, shape.vocab_size),))
            values[: len(known)] = known
        return values
