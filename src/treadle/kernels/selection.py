"""Which kernels a run uses in place of PyTorch's plain ones."""

from dataclasses import dataclass
from functools import partial

import torch

from treadle.console import note
from treadle.kernels.cpu.block_products import OwnProducts, Products
from treadle.kernels.cpu.blocked_attention import attention_library, blocked_attend, first_keys_mask
from treadle.kernels.cpu.fused_block import fused_forward, fused_norm
from treadle.kernels.cpu.linears import mixed_linear, onednn_linear, own_linear
from treadle.kernels.cpu.matmul import add_product, multiplies, own_matmul
from treadle.kernels.cpu.native import BuildError
from treadle.kernels.cpu.onednn import onednn_matmul
from treadle.kernels.cpu.rows import add_in_place, exponentiate, rows_library
from treadle.model.decoder import Decoder
from treadle.model.layers import Linear, Multiply
from treadle.model.masks import block_mask

_told_of_failure = False


@dataclass(frozen=True)
class Kernels:
    onednn: bool = False
    blocked_attention: bool = False
    plain_weight_gradients: bool = False
    """With `onednn`, whether these products stay with the default library."""
    fused: bool = False
    """With `blocked_attention`, whether blocks run as `fused_forward`."""
    own_products: bool = False
    """Whether products go through matmul.cpp, in place of any library."""
    flex_attention: bool = False
    """On CUDA, whether passes with a mask take FlexAttention."""

    def are_available(self, dtype: torch.dtype, head_dim: int) -> bool:
        if self.onednn and dtype != torch.float32:
            return False
        try:
            if self.own_products and not multiplies(dtype):
                return False
            if self.blocked_attention:
                attention_library(dtype, head_dim)
            if self.fused:
                rows_library(dtype)
        except BuildError as error:
            _tell_of_failure(error)
            return False
        return not self.onednn or torch.backends.mkldnn.is_available()

    def install(self, model: Decoder) -> None:
        products = Products(model.dtype, torch.matmul, torch.matmul)
        if self.own_products:
            products = OwnProducts(model.dtype)
            model.loss.matmul, model.loss.add_product = own_matmul, add_product
            _set_linear(model, own_linear)
        elif self.onednn:
            is_mixed = self.plain_weight_gradients
            for_weights = torch.matmul if is_mixed else onednn_matmul
            products = Products(model.dtype, onednn_matmul, for_weights)
            model.loss.matmul = onednn_matmul
            model.loss.head_gradient_matmul = torch.mm if is_mixed else onednn_matmul
            _set_linear(model, mixed_linear if is_mixed else onednn_linear)
        if self.flex_attention:
            model.mask_of = block_mask
        if self.blocked_attention:
            model.mask_of = first_keys_mask
            for block in model.blocks:
                block.self_attn.attend = blocked_attend
        if self.fused:
            model.loss.exponentiate, model.loss.add = exponentiate, add_in_place
            model.loss.adds_to_grad = True
            model.model.embed_tokens.adds_to_head = model.lm_head is None
            norm = model.model.norm
            norm.forward = partial(fused_norm, model.dtype, norm)  # type: ignore[method-assign]
            for block in model.blocks:
                block.forward = partial(fused_forward, products, block)  # type: ignore[method-assign]


def _tell_of_failure(error: BuildError) -> None:
    global _told_of_failure
    if not _told_of_failure:
        note(f"This run falls back on slower kernels. {error}")
    _told_of_failure = True


def _set_linear(model: Decoder, multiply: Multiply) -> None:
    for layer in model.modules():
        if isinstance(layer, Linear):
            layer.multiply = multiply
