"""How llama.cpp wants a model's tensors named, ordered and typed."""

import math
from dataclasses import dataclass

from gguf import GGMLQuantizationType as Type
from torch import Tensor

from treadle.console import note
from treadle.errors import InputError
from treadle.formats.gguf.blocks import MOST_LEVELS, block_size, stored_bytes
from treadle.recipe.model import Shape

FLOAT_MODEL_TYPES = (Type.F16, Type.BF16, Type.F32, Type.Q8_0, Type.Q5_0, Type.Q4_0)
_RENAMED = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "self_attn.o_proj": "attn_output",
    "self_attn.": "attn_",
    "mlp.": "ffn_",
    "_proj": "",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
}


def architecture(shape: Shape) -> str:
    """llama.cpp's `llama` takes biases, any head size and RoPE scaling. Its Qwens do not."""
    if shape.qk_norm:
        if shape.rope_scaling:
            raise InputError(
                "llama.cpp has no architecture with both qk_norm and Llama 3's rope_scaling. "
                "Export this model with --format hf."
            )
        return "qwen3"
    plain = shape.heads * shape.head_dim == shape.width and not shape.rope_scaling
    return "qwen2" if shape.qkv_bias and plain else "llama"


def gguf_name(name: str) -> str:
    for ours, theirs in _RENAMED.items():
        name = name.replace(ours, theirs)
    return name


def reorder(shape: Shape, name: str, tensor: Tensor, *, back: bool = False) -> Tensor:
    """The `llama` architecture rotates neighbouring rows together, and we pair a head's halves."""
    if architecture(shape) != "llama" or not (".q_proj." in name or ".k_proj." in name):
        return tensor
    half = shape.head_dim // 2
    heads = tensor.reshape(-1, *((half, 2) if back else (2, half)), *tensor.shape[1:])
    return heads.transpose(1, 2).reshape(tensor.shape)


def is_block_matrix(name: str) -> bool:
    return name.endswith("_proj.weight")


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
        hint = " For K-quants, export f16 and run llama-quantize on it." * ("_k" in type_name)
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
    for name, size in shape.tensors().items():
        choices = (Type.F32,) if len(size) == 1 else matrices if is_block_matrix(name) else tables
        types[name] = next(kind for kind in choices if size[-1] % block_size(kind) == 0)
    sizes = {name: size for name, size in shape.tensors().items() if is_block_matrix(name)}
    if misfits := {size[1]: types[name] for name, size in sizes.items() if types[name] != main}:
        others = " and ".join(f"rows of {length} as {k.name}" for length, k in misfits.items())
        note(f"{main.name} needs rows in multiples of {block_size(main)}; storing {others}.")
    length = sum(stored_bytes(types[name], math.prod(size)) for name, size in sizes.items())
    return GgufTypes(main, types, 8 * length / sum(map(math.prod, sizes.values())))
