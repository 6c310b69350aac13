"""The Llama-family decoder. Its parameters carry Hugging Face's names.

The residual stream and the norms are fp32. Matrix products run in `dtype`.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.architecture.shape import Shape
from treadle.model.attention import Cache, Rotation, rope_frequencies, rotate, rotation_at
from treadle.model.layers import Embedding, Layer, Linear, RMSNorm
from treadle.model.loss import FusedLoss, Targets
from treadle.model.masks import Mask, positions_in_documents
from treadle.model.operations import Operations

Auxiliary = dict[str, Tensor]
"""[sequences, length, ...] values for an objective. A block may return them after its output."""
Finish = Callable[[Tensor, Tensor, list[Auxiliary]], Tensor]
"""Makes a loss of the final states, the head's matrix and the blocks' auxiliary outputs."""


class Attention(nn.Module):
    def __init__(self, shape: Shape, layer: int) -> None:
        super().__init__()
        self.layer = layer
        self.head_dim = shape.head_dim
        queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        self.q_proj = Linear(shape.width, queries, bias=shape.qkv_bias)
        self.k_proj = Linear(shape.width, keys, bias=shape.qkv_bias)
        self.v_proj = Linear(shape.width, keys, bias=shape.qkv_bias)
        self.o_proj = Linear(queries, shape.width)
        self.q_norm = RMSNorm(shape.head_dim, shape.norm_eps) if shape.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(shape.head_dim, shape.norm_eps) if shape.qk_norm else nn.Identity()
        self.ops = Operations()

    def forward(self, x: Tensor, rotation: Rotation, mask: Mask, cache: Cache | None) -> Tensor:
        by_head = (*x.shape[:2], -1, self.head_dim)
        queries = rotate(self.q_norm(self.q_proj(x).view(by_head)), rotation).to(x.dtype)
        keys = rotate(self.k_norm(self.k_proj(x).view(by_head)), rotation).to(x.dtype)
        values = self.v_proj(x).view(by_head)
        queries, keys, values = (part.transpose(1, 2) for part in (queries, keys, values))
        if cache is not None:
            keys, values = cache.extend(self.layer, keys, values)
        attended = self.ops.attend(queries, keys, values, mask)
        output: Tensor = self.o_proj(attended.transpose(1, 2).flatten(2))
        return output


class FeedForward(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_proj = Linear(shape.width, shape.ffn)
        self.up_proj = Linear(shape.width, shape.ffn)
        self.down_proj = Linear(shape.ffn, shape.width)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))
        return output


class Block(nn.Module):
    def __init__(self, shape: Shape, layer: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.self_attn = Attention(shape, layer)
        self.mlp = FeedForward(shape)
        self.input_layernorm = RMSNorm(shape.width, shape.norm_eps)
        self.post_attention_layernorm = RMSNorm(shape.width, shape.norm_eps)

    def forward(self, x: Tensor, rotation: Rotation, mask: Mask, cache: Cache | None) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x).to(self.dtype), rotation, mask, cache)
        output: Tensor = x + self.mlp(self.post_attention_layernorm(x).to(self.dtype))
        return output


class Trunk(nn.Module):
    def __init__(self, shape: Shape, dtype: torch.dtype) -> None:
        super().__init__()
        self.embed_tokens = Embedding(shape.vocab_size, shape.width)
        self.layers = nn.ModuleList(Block(shape, layer, dtype) for layer in range(shape.layers))
        self.norm = RMSNorm(shape.width, shape.norm_eps)

    def forward(
        self,
        tokens: Tensor,
        rotation: Rotation,
        mask: Mask,
        cache: Cache | None,
        auxiliary: list[Auxiliary] | None,
    ) -> Tensor:
        x = self.embed_tokens(tokens).float()
        for block in self.layers:
            x = block(x, rotation, mask, cache)
            if isinstance(x, tuple):
                x, of_block = x
                if auxiliary is not None:
                    auxiliary.append(of_block)
        output: Tensor = self.norm(x)
        return output


class Decoder(nn.Module):
    """Parameters are left unset: `build_model` fills them."""

    def __init__(self, shape: Shape, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.shape = shape
        self.table = dict(shape.table())
        """Its parameters by name. A transform that adds one enters it here."""
        self.dtype = dtype
        self.model = Trunk(shape, dtype)
        self.lm_head = None if shape.tie_embeddings else Layer(shape.vocab_size, shape.width)
        self.loss = FusedLoss()
        self.ops = Operations()
        self._frequencies = rope_frequencies(shape)

    def use(self, ops: Operations) -> None:
        """Have every part compute with a back end's operations."""
        parts: list[Any] = [*self.modules(), self.loss]
        for part in parts:
            if hasattr(part, "ops"):
                part.ops = ops

    @property
    def blocks(self) -> list[Block]:
        return [block for block in self.model.layers if isinstance(block, Block)]

    @property
    def device(self) -> torch.device:
        return self.model.norm.weight.device

    def forward(self, tokens: Tensor, documents: Tensor | None, loss: Targets | Finish) -> Tensor:
        """The summed cross-entropy of some targets (see `FusedLoss`), or a loss of one's own.

        A sharded model has its head only within this call.
        """
        if isinstance(loss, Targets):
            return self.loss(self.hidden(tokens, documents), self._head(), loss)
        auxiliary: list[Auxiliary] = []
        states = self.hidden(tokens, documents, auxiliary=auxiliary)
        return loss(states, self._head(), auxiliary)

    def hidden(
        self,
        tokens: Tensor,
        documents: Tensor | None = None,
        cache: Cache | None = None,
        positions: Tensor | None = None,
        auxiliary: list[Auxiliary] | None = None,
    ) -> Tensor:
        """The final states of [sequences, length] tokens.

        A token sees only earlier ones with its own number in `documents`, so left padding is a
        document of its own. Positions default to counting on from the cache, and without a cache
        to counting from each document's start.
        """
        start = 0 if cache is None else cache.length
        mask: Mask = None
        if cache is not None:
            mask = cache.admit(tokens, documents, self.dtype)
        elif documents is not None:
            mask = self.ops.mask(documents, self.dtype)
            positions = positions_in_documents(documents) if positions is None else positions
        if positions is None:
            positions = torch.arange(start, start + tokens.shape[1], device=tokens.device)[None]
        self._frequencies = self._frequencies.to(tokens.device)
        rotation = rotation_at(positions, self._frequencies)
        states: Tensor = self.model(tokens, rotation, mask, cache, auxiliary)
        return states.to(self.dtype)

    def logits(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self._head().to(hidden.dtype)).float()

    def _head(self) -> Tensor:
        return (self.lm_head or self.model.embed_tokens).table()
