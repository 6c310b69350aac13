"""Which kernels a run uses in place of PyTorch's plain ones."""

from dataclasses import dataclass

import torch

from treadle.architecture.shape import Shape
from treadle.console import note
from treadle.kernels.cpu.blocked_attention import attention_library
from treadle.kernels.cpu.fused_block import is_fusable
from treadle.kernels.cpu.linears import Library
from treadle.kernels.cpu.matmul import multiplies
from treadle.kernels.cpu.native import BuildError
from treadle.kernels.cpu.operations import CpuOperations, FusedOperations
from treadle.kernels.cpu.rows import rows_library
from treadle.kernels.cuda.operations import CudaOperations, TritonLossOperations
from treadle.model.decoder import Decoder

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
    triton_loss: bool = False
    """On CUDA, whether the passes over the logits are Triton kernels."""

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

    def install(self, model: Decoder, device_type: str = "cpu") -> None:
        if device_type == "cuda":
            kind = TritonLossOperations if self.triton_loss else CudaOperations
            model.use(kind(flex_attention=self.flex_attention))
        elif self.fused:
            ops = FusedOperations(self._library, model.dtype, is_tied=model.lm_head is None)
            model.use(ops)
            ops.fuse(model.blocks)
        elif device_type == "cpu":
            model.use(CpuOperations(self._library, blocked_attention=self.blocked_attention))

    @property
    def _library(self) -> Library | None:
        if self.own_products:
            return "own"
        if self.onednn:
            return "mixed" if self.plain_weight_gradients else "onednn"
        return None


def has_fusable_blocks(shape: Shape) -> bool:
    with torch.device("meta"):
        return all(map(is_fusable, Decoder(shape).model.layers))


def _tell_of_failure(error: BuildError) -> None:
    global _told_of_failure
    if not _told_of_failure:
        note(f"This run falls back on slower kernels. {error}")
    _told_of_failure = True
