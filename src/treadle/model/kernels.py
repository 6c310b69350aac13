"""Which of the CPU kernels a run uses."""

from dataclasses import dataclass

import torch

from treadle.model.cpu.blocked_attention import attention_library, blocked_attend, first_keys_mask
from treadle.model.cpu.native import BuildError
from treadle.model.cpu.onednn import mixed_linear, onednn_linear, onednn_matmul
from treadle.model.decoder import Decoder
from treadle.model.layers import Linear


@dataclass(frozen=True)
class Kernels:
    onednn: bool = False
    blocked_attention: bool = False
    plain_weight_gradients: bool = False
    """With `onednn`, whether these products stay with the default library."""

    def are_available(self, dtype: torch.dtype, head_dim: int) -> bool:
        if self.blocked_attention:
            try:
                attention_library(dtype, head_dim)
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
