"""QLoRA's four-bit NormalFloat, with torchao's levels and codes.

They are kept as plain bytes, row by row, so that any number of ranks can split a matrix. Each
block's scale stays in bf16: quantizing the scales too would save 0.12 bits a weight, and make a
row depend on all the others.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.console import without_logged_warnings
from treadle.extras import require
from treadle.transforms.frozen import NF4_BLOCK, NF4_BLOCK_BYTES

_CODE_BYTES = NF4_BLOCK // 2


def pack(values: Tensor) -> Tensor:
    """Bytes of `nf4_size`. They are the same on any device."""
    padded = F.pad(values.bfloat16(), (0, -values.shape[-1] % NF4_BLOCK))
    blocks = padded.reshape(-1, NF4_BLOCK)
    scales = blocks.abs().amax(dim=1, keepdim=True)
    codes = _to_nf4(blocks.float()).quantized_data.view(-1, _CODE_BYTES)
    return torch.cat([codes, scales.view(torch.uint8)], dim=1).view(*values.shape[:-1], -1)


def level_pairs() -> Tensor:
    """The two levels that each byte stands for."""
    levels = _to_nf4(torch.ones(NF4_BLOCK, device="cpu")).nf4
    return torch.cartesian_prod(levels, levels)


def unpack(packed: Tensor, pairs: Tensor, columns: int) -> Tensor:
    """The values, in the type of `pairs`."""
    blocks = packed.view(-1, NF4_BLOCK_BYTES)
    scales = blocks[:, _CODE_BYTES:].contiguous().view(torch.bfloat16)
    values = F.embedding(blocks[:, :_CODE_BYTES].int(), pairs).flatten(1).mul_(scales)
    return values.view(*packed.shape[:-1], -1)[..., :columns].contiguous()


def _to_nf4(values: Tensor) -> Any:
    require("torchao", extra="nf4", purpose="lora.base: nf4")
    with without_logged_warnings():
        from torchao.quantization import to_nf4

    return to_nf4(values, NF4_BLOCK, scaler_block_size=1)
