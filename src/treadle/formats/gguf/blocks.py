"""GGUF's tensor types, and packing a QAT matrix into them without quantizing it again."""

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from gguf.quants import quantize
from numpy.typing import NDArray

from treadle.errors import InputError

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

MOST_LEVELS = {
    Type.TQ1_0: 3,
    Type.TQ2_0: 3,
    Type.Q4_0: 15,
    Type.Q5_0: 31,
    Type.Q8_0: 255,
    Type.F32: 255,
}
"""The types that hold step x code exactly, smallest first."""


def block_size(kind: Type) -> int:
    return GGML_QUANT_SIZES[kind][0]


def stored_bytes(kind: Type, values: int) -> int:
    block_values, block_bytes = GGML_QUANT_SIZES[kind]
    return values // block_values * block_bytes


def recover_grid(name: str, matrix: Floats, levels: int) -> tuple[Floats, NDArray[np.int8]]:
    """An fp16 step for each row, and the codes whose products with it are exactly `matrix`."""
    largest_code = (levels - 1) // 2
    steps = np.zeros((len(matrix), 1), np.float32)
    codes = np.zeros(matrix.shape, np.int8)
    rows = np.flatnonzero(matrix.any(axis=1))
    # A row's smallest magnitude is one step, unless the row happens to hold no 1 or -1.
    for smallest_code in range(1, largest_code + 1):
        values = matrix[rows]
        smallest = np.abs(values).min(axis=1, keepdims=True, where=values != 0, initial=np.inf)
        with np.errstate(all="ignore"):
            step = (smallest / smallest_code).astype(np.float16).astype(np.float32)
            code = np.rint(values / step).clip(-largest_code, largest_code)
            exact = (code * step == values).all(axis=1)
        steps[rows[exact]], codes[rows[exact]] = step[exact], code[exact]
        rows = rows[~exact]
    if len(rows):
        raise InputError(
            f"The model is recorded as having {levels} levels, but row {rows[0]} of {name} is not "
            "on such a grid. If it was converted or trained further, export the original run, or "
            "remove treadle.levels from its config.json to export it as a float model."
        )
    return steps, codes


def pack_few_level(name: str, matrix: Floats, levels: int, kind: Type) -> Bytes:
    """The library's quantizers would choose new steps from each block's largest weight."""
    steps, codes = recover_grid(name, matrix, levels)
    if kind in (Type.TQ1_0, Type.TQ2_0, Type.F32):  # Here the largest weight is the step.
        return quantize(matrix, kind).view(np.uint8)
    blocks = codes.reshape(len(matrix), -1, block_size(kind))
    scales = np.repeat(steps.astype("<f2").view(np.uint8)[:, None], blocks.shape[1], axis=1)
    if kind == Type.Q8_0:
        fields = [blocks.view(np.uint8)]
    elif kind == Type.Q4_0:
        fields = [_nibbles((blocks + 8).astype(np.uint8))]
    else:
        unsigned = (blocks + 16).astype(np.uint8)
        fields = [np.packbits(unsigned >> 4, axis=-1, bitorder="little"), _nibbles(unsigned)]
    return np.concatenate([scales, *fields], axis=-1).reshape(len(matrix), -1)


def _nibbles(blocks: Bytes) -> Bytes:
    """The low four bits of value j and of value j + 16 share byte j."""
    first, second = np.split(blocks & 0x0F, 2, axis=-1)
    return np.asarray(first | second << 4, np.uint8)
