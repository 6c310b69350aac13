"""How llama.cpp wants a model's tensors named, ordered and typed."""

import math
from dataclasses import dataclass

from gguf import GGMLQuantizationType as Type
from torch import Tensor

from treadle.architecture.families import gguf_of
from treadle.architecture.shape import Shape
from treadle.console import note
from treadle.errors import InputError
from treadle.formats.gguf.blocks import MOST_LEVELS, block_size, stored_bytes

FLOAT_MODEL_TYPES = (Type.F16, Type.BF16, Type.F32, Type.Q8_0, Type.Q5_0, Type.Q4_0)


def reorder(shape: Shape, name: str, tensor: Tensor, *, back: bool = False) -> Tensor:
    """From our pairs of rotated rows to the architecture's, or back."""
    if not (gguf_of(shape).pairs_neighbours and shape.table()[name].is_rotated):
        return tensor
    half = shape.head_dim // 2
    heads = tensor.reshape(-1, *((half, 2) if back else (2, half)), *tensor.shape[1:])
    return heads.transpose(1, 2).reshape(tensor.shape)


@dataclass(frozen=True)
class GgufTypes:
    main: Type
    """The type of the blocks' matrices, wherever their rows are whole blocks of it."""
    types: dict[str, Type]
    bits_per_weight: float
    """Of the blocks' matrices."""


def choose_layout(shape: Shape, levels: int | None, type_name: str) -> GgufTypes:
    if levels:
        allowed = tuple(kind for kind, most in MOST_LEVELS.items() if levels <= most)
        reason = f"to hold this model's {levels} levels exactly"
    else:
        allowed, reason = FLOAT_MODEL_TYPES, "for a float model"
    names = {kind.name.lower(): kind for kind in allowed}
    if type_name != "auto" and type_name not in names:
        hint = (
            " For K-quants, export f16 and run llama-quantize on it." if "_k" in type_name else ""
        )
        raise InputError(
            f"--type must be one of {', '.join(names)} {reason}, not {type_name}.{hint}"
        )
    main = names.get(type_name, allowed[0])
    tables: tuple[Type, ...]
    if levels:
        matrices = allowed[allowed.index(main) :]
        tables = (Type.F32 if main == Type.F32 else Type.F16,)
    else:
        matrices = (main, Type.F16)
        # The embedding and head suffer most from rounding, so they keep eight bits at least.
        tables = (Type.Q8_0 if main in (Type.Q4_0, Type.Q5_0) else main, Type.F16)
    types = {}
    for name, spec in shape.table().items():
        choices = {"matrices": matrices, "embedding": tables, "head": tables}.get(spec.kind)
        fitting = (kind for kind in choices or (Type.F32,) if spec.size[-1] % block_size(kind) == 0)
        types[name] = next(fitting)
    sizes = {spec.name: spec.size for spec in shape.matrices()}
    if misfits := {size[-1]: types[name] for name, size in sizes.items() if types[name] != main}:
        others = " and ".join(f"rows of {length} as {k.name}" for length, k in misfits.items())
        note(f"{main.name} needs rows in multiples of {block_size(main)}; storing {others}.")
    length = sum(stored_bytes(types[name], math.prod(size)) for name, size in sizes.items())
    return GgufTypes(main, types, 8 * length / sum(map(math.prod, sizes.values())))
