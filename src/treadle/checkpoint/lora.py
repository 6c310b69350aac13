"""The weights of a LoRA run: those that it froze, and those with its adapters merged in."""

from dataclasses import dataclass

from torch import Tensor

from treadle.checkpoint.reader import StoredCheckpoint, tensor_key
from treadle.model.weights import WEIGHTS, Region, Weights
from treadle.recipe.features import ROW_SCALE, Lora
from treadle.transforms import nf4
from treadle.transforms.frozen import held_type


@dataclass(frozen=True)
class SavedFrozen:
    """The frozen weights of a checkpoint that holds them."""

    checkpoint: StoredCheckpoint

    def read(self, name: str, region: Region = ()) -> Tensor:
        stored, key = self.checkpoint, tensor_key(0, WEIGHTS, name)
        spec = stored.shape.table()[name]
        if held_type(spec, _settings(stored).base) != "nf4":
            return stored.read(key, region)
        packed = stored.read(key, region[:1]).byte()
        return nf4.unpack(packed, nf4.level_pairs(), spec.size[-1])[:, *region[1:]]


@dataclass(frozen=True)
class Merged:
    """The model that was trained: on rounded frozen weights, if `lora.base` names a rounding."""

    checkpoint: StoredCheckpoint
    frozen: Weights
    is_rounded: bool = True

    def read(self, name: str, region: Region = ()) -> Tensor:
        stored, lora = self.checkpoint, _settings(self.checkpoint)
        spec, total = stored.shape.table()[name], self._as_held(name, region)
        if spec.kind == "matrices":
            inner, outer = (tensor_key(0, WEIGHTS, f.name) for f in spec.lora_factors(lora.rank))
            if stored.has(inner):
                dim = int(spec.is_per_expert)  # That of the rows.
                up, down = stored.read(outer, region[: dim + 1]), stored.read(inner, region[:dim])
                add = total.baddbmm_ if spec.is_per_expert else total.addmm_
                columns = region[dim + 1] if len(region) > dim + 1 else slice(None)
                add(up, down[..., columns], alpha=lora.scale)
        if lora.row_ids and spec.kind in ("embedding", "head"):
            rows = spec.lora_rows(len(lora.row_ids))
            added = stored.read(tensor_key(0, WEIGHTS, rows.name))[:, *region[1:]]
            first = region[0].start if region else 0
            for id_, row in zip(lora.row_ids, added, strict=True):
                if first <= id_ < first + len(total):
                    total[id_ - first].add_(row, alpha=ROW_SCALE)
        return total

    def _as_held(self, name: str, region: Region) -> Tensor:
        spec, base = self.checkpoint.shape.table()[name], _settings(self.checkpoint).base
        held = held_type(spec, base if self.is_rounded and base != "auto" else "fp32")
        if held == "nf4" and not isinstance(self.frozen, SavedFrozen):
            packed = nf4.pack(self.frozen.read(name, region[:1]))
            return nf4.unpack(packed, nf4.level_pairs(), spec.size[-1])[:, *region[1:]]
        values = self.frozen.read(name, region)
        return (values.bfloat16() if held == "bf16" else values).float()


def _settings(checkpoint: StoredCheckpoint) -> Lora:
    assert checkpoint.recipe.lora is not None
    return checkpoint.recipe.lora
