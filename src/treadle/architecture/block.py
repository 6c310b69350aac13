"""One layer of the decoder: what it holds, what it computes, and what that costs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from treadle.architecture.parameters import ParameterSpec, norm
from treadle.architecture.rope import Rope

if TYPE_CHECKING:
    from treadle.architecture.shape import Shape

_QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
_GATED = ("mlp.up_proj", "mlp.gate_proj")


@dataclass(frozen=True)
class BlockSpec:
    shape: "Shape"
    layer: int

    @property
    def rope(self) -> Rope:
        shape = self.shape
        return Rope(shape.head_dim, shape.rope_theta, shape.rope_scaling)

    def table(self) -> list[ParameterSpec]:
        norms = (norm(n, self.shape.width) for n in ("input_layernorm", "post_attention_layernorm"))
        specs = (*self._attention(), *self._feed_forward(), *norms)
        return [replace(spec, layer=self.layer) for spec in specs]

    @property
    def parameters(self) -> int:
        return sum(spec.values for spec in self.table())

    def flops_per_token(self, seq_len: int) -> int:
        """Forward and backward, with attention counted over the whole square as PaLM does."""
        return 6 * self.parameters + 12 * self.shape.heads * self.shape.head_dim * seq_len

    def activation_bytes(self, item_size: int, *, is_fused: bool = False) -> int:
        """What it keeps of one token for the backward pass, if matmuls have `item_size`."""
        shape = self.shape
        queries_and_keys = (shape.heads + shape.kv_heads) * shape.head_dim
        attention = 2 * item_size * queries_and_keys  # With the values and the output.
        if is_fused:  # The CPU's fused block keeps the inputs of the norms and the gate.
            return 8 * shape.width + attention + 2 * item_size * shape.ffn
        # A norm keeps its input and its normalised value in fp32, and the next matmul its output.
        norms = 2 * (8 + item_size) * shape.width + 8 * queries_and_keys * shape.qk_norm
        return norms + attention + 4 * item_size * shape.ffn

    def _attention(self) -> Iterator[ParameterSpec]:
        shape = self.shape
        queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        for module, rows, is_rotated in zip(
            _QKV, (queries, keys, keys), (True, True, False), strict=True
        ):
            weight = replace(self._inward(module, rows, _QKV), is_rotated=is_rotated)
            yield weight
            if shape.qkv_bias:
                yield weight.bias()
        yield replace(self._outward("self_attn.o_proj", queries), writes_residual="attention")
        if shape.qk_norm:
            yield norm("self_attn.q_norm", shape.head_dim)
            yield norm("self_attn.k_norm", shape.head_dim)

    def _feed_forward(self) -> Iterator[ParameterSpec]:
        ffn = self.shape.ffn
        yield self._inward("mlp.gate_proj", ffn, _GATED)
        yield self._inward("mlp.up_proj", ffn, _GATED)
        yield replace(self._outward("mlp.down_proj", ffn), writes_residual="mlp")

    def _inward(self, module: str, rows: int, fused_with: tuple[str, ...]) -> ParameterSpec:
        size = (rows, self.shape.width)
        return ParameterSpec(module, size, "matrices", split_dim=0, fused_with=fused_with)

    def _outward(self, module: str, columns: int) -> ParameterSpec:
        return ParameterSpec(module, (self.shape.width, columns), "matrices", split_dim=1)
