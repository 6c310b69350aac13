"""A model's sizes, and the one table of parameters that follows from them."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Self

from pydantic import model_validator

from treadle.architecture.block import BlockSpec
from treadle.architecture.parameters import ParameterSpec, norm
from treadle.architecture.rope import RopeScaling
from treadle.sections.fields import Count, Positive, Section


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

    def blocks(self) -> list[BlockSpec]:
        return [BlockSpec(self, layer) for layer in range(self.layers)]

    def table(self) -> Mapping[str, ParameterSpec]:
        """Every parameter, under Hugging Face's names. A tied head has no entry."""
        return _table(self)

    def tensors(self) -> dict[str, tuple[int, ...]]:
        return {name: spec.size for name, spec in self.table().items()}

    def matrices(self) -> list[ParameterSpec]:
        """Those of the blocks."""
        return [spec for spec in self.table().values() if spec.kind == "matrices"]

    def vocabulary_tables(self) -> list[ParameterSpec]:
        """The embedding, and the head unless it is tied."""
        return [spec for spec in _around(self) if spec.kind in ("embedding", "head")]

    def head(self) -> ParameterSpec:
        """As it is where it is not tied."""
        return ParameterSpec("lm_head", (self.vocab_size, self.width), "head", split_dim=0)

    @property
    def parameters(self) -> int:
        return sum(spec.values for spec in self.table().values())

    def flops_per_token(self, seq_len: int) -> int:
        """Forward and backward."""
        return _flops_per_token(self, seq_len)


@lru_cache(16)
def _flops_per_token(shape: Shape, seq_len: int) -> int:
    return 6 * shape.head().values + sum(b.flops_per_token(seq_len) for b in shape.blocks())


def _around(shape: Shape) -> Iterator[ParameterSpec]:
    """The embedding, and then what follows the blocks."""
    size = (shape.vocab_size, shape.width)
    yield ParameterSpec("model.embed_tokens", size, "embedding", split_dim=0)
    yield norm("model.norm", shape.width)
    if not shape.tie_embeddings:
        yield shape.head()


@lru_cache(16)
def _table(shape: Shape) -> dict[str, ParameterSpec]:
    embedding, *after = _around(shape)
    blocks = (spec for block in shape.blocks() for spec in block.table())
    return {spec.name: spec for spec in (embedding, *blocks, *after)}
