"""Which of the CPU kernels a run uses."""

from dataclasses import dataclass
from functools import partial

import torch

from treadle.model.cpu.blocked_attention import attention_library, blocked_attend, first_keys_mask
from treadle.model.cpu.fused_block import Products, fused_forward
from treadle.model.cpu.native import BuildError
from treadle.model.cpu.onednn import mixed_linear, onednn_linear, onednn_matmul
from treadle.model.cpu.rows import add_in_place, exponentiate, rows_library
from treadle.model.decoder import Decoder
from treadle.model.layers import Linear


@dataclass(frozen=True)
class Kernels:
    onednn: bool = False
    blocked_attention: bool = False
    plain_weight_gradients: bool = False
    """With `onednn`, whether these products stay with the default library."""
    fused: bool = False
    """With `blocked_attention`, whether blocks run as `fused_forward`."""

    def are_available(self, dtype: torch.dtype, head_dim: int) -> bool:
        try:
            if self.blocked_attention:
                attention_library(dtype, head_dim)
            if self.fused:
                rows_library(dtype)
        except BuildError:
            return False
        return not self.onednn or (dtype == torch.float32 and torch.backends.mkldnn.is_available())

    def install(self, model: Decoder) -> None:
        if self.onednn:
            is_mixed = self.plain_weight_gradients
            model.loss.matmul = onednn_matmul
            model.loss.head_gradient_matmul = torch.mm if is_mixed else onednn_matmul
            for layer in model.modules():
                if isinstance(layer, Linear):
                    layer.multiply = mixed_linear if is_mixed else onednn_linear
        if self.blocked_attention:
            model.mask_of = first_keys_mask
            for block in model.blocks:
                block.self_attn.attend = blocked_attend
        if self.fused:
            matmul = onednn_matmul if self.onednn else torch.matmul
            for_weights = torch.matmul if self.plain_weight_gradients else matmul
            forward = partial(fused_forward, Products(model.dtype, matmul, for_weights))
            model.loss.exponentiate, model.loss.add = exponentiate, add_in_place
            model.loss.adds_to_grad = True
            for block in model.blocks:
                block.forward = partial(forward, block)  # type: ignore[method-assign]
