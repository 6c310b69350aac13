"""A model's sizes, and the one table of parameters that follows from them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Self

from pydantic import model_validator

from treadle.architecture.parameters import ParameterSpec
from treadle.sections.fields import Count, Positive, Section

_QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
_GATED = ("mlp.up_proj", "mlp.gate_proj")


class RopeScaling(Section):
    """Llama 3's stretching of the slow rotary frequencies."""

    factor: Positive = 8.0
    """How much slower the slowest frequencies turn."""
    low_freq_factor: Positive = 1.0
    """Wavelengths above `original_context` / this are stretched in full."""
    high_freq_factor: Positive = 4.0
    """Wavelengths below `original_context` / this are left alone."""
    original_context: Count = 8192
    """The context length before stretching."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must exceed low_freq_factor")
        return self


class Shape(Section):
    """Everything that decides what a model computes from its weights."""

    width: Count
    layers: Count
    heads: Count
    kv_heads: Count
    head_dim: Count
    ffn: Count
    vocab_size: Count
    tie_embeddings: bool = True
    qkv_bias: bool = False
    qk_norm: bool = False
    norm_eps: Positive = 1e-5
    rope_theta: Positive = 10_000.0
    rope_scaling: RopeScaling | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.heads % self.kv_heads:
            raise ValueError(f"kv_heads ({self.kv_heads}) must divide heads ({self.heads})")
        if self.head_dim % 2:
            raise ValueError(f"head_dim ({self.head_dim}) must be even, for rotary positions")
        return self

    def table(self) -> Mapping[str, ParameterSpec]:
        """Every parameter, under Hugging Face's names. A tied head has no entry."""
        return _table(self)

    def tensors(self) -> dict[str, tuple[int, ...]]:
        return {name: spec.size for name, spec in self.table().items()}

    def matrices(self) -> list[ParameterSpec]:
        """Those of the blocks."""
        return [spec for spec in self.table().values() if spec.kind == "matrices"]

    @property
    def block_parameters(self) -> int:
        return sum(spec.values for spec in _block(self))

    @property
    def parameters(self) -> int:
        return sum(spec.values for spec in _around(self)) + self.layers * self.block_parameters

    def flops_per_token(self, seq_len: int) -> int:
        """Forward and backward, with attention counted over the whole square as PaLM does."""
        multiplied = self.layers * self.block_parameters + self.vocab_size * self.width
        return 6 * multiplied + 12 * self.layers * self.heads * self.head_dim * seq_len


def _norm(module: str, size: int) -> ParameterSpec:
    return ParameterSpec(module, (size,), "norms", start="ones")


def _block(shape: Shape) -> Iterator[ParameterSpec]:
    def inward(module: str, rows: int, fused_with: tuple[str, ...]) -> ParameterSpec:
        size = (rows, shape.width)
        return ParameterSpec(module, size, "matrices", split_dim=0, fused_with=fused_with)

    def outward(module: str, columns: int) -> ParameterSpec:
        return ParameterSpec(module, (shape.width, columns), "matrices", split_dim=1)

    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    for module, rows, is_rotated in zip(
        _QKV, (queries, keys, keys), (True, True, False), strict=True
    ):
        weight = replace(inward(module, rows, _QKV), is_rotated=is_rotated)
        yield weight
        if shape.qkv_bias:
            yield weight.bias()
    yield replace(outward("self_attn.o_proj", queries), writes_residual="attention")
    if shape.qk_norm:
        yield _norm("self_attn.q_norm", shape.head_dim)
        yield _norm("self_attn.k_norm", shape.head_dim)
    yield inward("mlp.gate_proj", shape.ffn, _GATED)
    yield inward("mlp.up_proj", shape.ffn, _GATED)
    yield replace(outward("mlp.down_proj", shape.ffn), writes_residual="mlp")
    yield _norm("input_layernorm", shape.width)
    yield _norm("post_attention_layernorm", shape.width)


def _around(shape: Shape) -> Iterator[ParameterSpec]:
    """The embedding, and then what follows the blocks."""
    size = (shape.vocab_size, shape.width)
    yield ParameterSpec("model.embed_tokens", size, "embedding", split_dim=0)
    yield _norm("model.norm", shape.width)
    if not shape.tie_embeddings:
        yield ParameterSpec("lm_head", size, "head", split_dim=0)


@lru_cache(16)
def _table(shape: Shape) -> dict[str, ParameterSpec]:
    (embedding, *after), block = _around(shape), list(_block(shape))
    blocks = (replace(spec, layer=layer) for layer in range(shape.layers) for spec in block)
    return {spec.name: spec for spec in (embedding, *blocks, *after)}
