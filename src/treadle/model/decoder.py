"""The decoder of every family. Its parameters carry Hugging Face's names.

The residual stream and the norms are fp32. Matrix products run in `dtype`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.architecture.block import BlockSpec
from treadle.architecture.parameters import ParameterSpec
from treadle.architecture.shape import Shape
from treadle.model.attention import Cache, Softmax
from treadle.model.experts import Gating, Mixture
from treadle.model.fitting import fit_to_table
from treadle.model.layers import Embedding, Layer, Linear, RMSNorm
from treadle.model.loss import FusedLoss, Targets
from treadle.model.masks import Mask, positions_in_documents
from treadle.model.operations import Operations
from treadle.model.rope import Rotary, Rotation, rotate

Auxiliary = dict[str, Tensor]
"""[sequences, length, ...] values for an objective. A block may return them after its output."""
Finish = Callable[[Tensor, Tensor, list[Auxiliary]], Tensor]
"""Makes a loss of the final states, the head's matrix and the blocks' auxiliary outputs."""
MaskOf = Callable[[int | None], Mask]
"""Makes the mask of the layers with a window of this size, or with none."""


def _gating(shape: Shape) -> Gating:
    """What an MLP makes of its gate and up projections."""
    limit, alpha = shape.swiglu_limit, shape.swiglu_alpha

    def clamped_swiglu(gate: Tensor, up: Tensor) -> Tensor:
        gate = gate.clamp(max=limit)
        return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1)

    gatings: dict[str, Gating] = {
        "silu": lambda gate, up: F.silu(gate) * up,
        "gelu_tanh": lambda gate, up: F.gelu(gate, approximate="tanh") * up,
        "clamped_swiglu": clamped_swiglu,
    }
    return gatings[shape.activation]


def _norm(shape: Shape, size: int) -> RMSNorm:
    return RMSNorm(size, shape.norm_eps, is_zero_centered=shape.zero_centered_norms)


def _qk_norm(shape: Shape, heads: int) -> nn.Module:
    if shape.qk_norm == "projection":
        return _norm(shape, heads * shape.head_dim)
    return _norm(shape, shape.head_dim) if shape.qk_norm else nn.Identity()


def _times(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x.float() * factor


class Attention(nn.Module):
    def __init__(self, shape: Shape, layer: int) -> None:
        super().__init__()
        self.layer = layer
        self.head_dim = shape.head_dim
        queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        self.q_proj = Linear(shape.width, queries, bias=shape.qkv_bias)
        self.k_proj = Linear(shape.width, keys, bias=shape.qkv_bias)
        self.v_proj = Linear(shape.width, keys, bias=shape.qkv_bias)
        self.o_proj = Linear(queries, shape.width, bias=shape.output_bias)
        self.q_norm = _qk_norm(shape, shape.heads)
        self.k_norm = _qk_norm(shape, shape.kv_heads)
        self.sinks = nn.Parameter(torch.empty(shape.heads)) if shape.sinks else None
        self.norms_whole_projection = shape.qk_norm == "projection"
        self.clip, self.cap = shape.qkv_clip, shape.attention_cap
        # Every kernel divides the scores by sqrt(head_dim). The queries bring any other scale.
        multiplier = shape.attention_multiplier
        self.query_factor = multiplier * math.sqrt(shape.head_dim) if multiplier else 1.0
        self.ops = Operations()

    def forward(self, x: Tensor, rotation: Rotation, mask: Mask, cache: Cache | None) -> Tensor:
        queries = rotate(self._heads(self.q_proj(x), self.q_norm), rotation)
        queries = _times(queries, self.query_factor).to(x.dtype)
        keys = rotate(self._heads(self.k_proj(x), self.k_norm), rotation).to(x.dtype)
        values = self._heads(self.v_proj(x), lambda heads: heads)
        queries, keys, values = (part.transpose(1, 2) for part in (queries, keys, values))
        if cache is not None:
            keys, values = cache.extend(self.layer, keys, values)
        attended = self.attend(queries, keys, values, mask, self._softmax(len(x)))
        output: Tensor = self.o_proj(attended.transpose(1, 2).flatten(2))
        return output

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Mask, softmax: Softmax
    ) -> Tensor:
        """The only place where tokens meet. Context parallelism wraps it."""
        return self.ops.attend(queries, keys, values, mask, softmax)

    def _heads(self, projected: Tensor, norm: Callable[[Tensor], Tensor]) -> Tensor:
        by_head = (*projected.shape[:2], -1, self.head_dim)
        if self.norms_whole_projection:
            heads = norm(projected).view(by_head)
        else:
            heads = norm(projected.view(by_head))
        return heads if self.clip is None else heads.clamp(-self.clip, self.clip)

    def _softmax(self, sequences: int) -> Softmax:
        if self.sinks is None:
            return Softmax(self.cap)
        by_worker = self.sinks.float().view(-1, self.sinks.shape[-1])
        return Softmax(self.cap, by_worker.repeat_interleave(sequences // len(by_worker), dim=0))


class FeedForward(nn.Module):
    def __init__(self, shape: Shape, ffn: int) -> None:
        super().__init__()
        self.gate_proj = Linear(shape.width, ffn, bias=shape.mlp_bias)
        self.up_proj = Linear(shape.width, ffn, bias=shape.mlp_bias)
        self.down_proj = Linear(ffn, shape.width, bias=shape.mlp_bias)
        self.gating = _gating(shape)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.down_proj(self.gating(self.gate_proj(x), self.up_proj(x)))
        return output


class Block(nn.Module):
    """One layer. A plug-in's block derives from it, and overrides `forward` and perhaps `table`."""

    plugin_kind: ClassVar[str] = "block"

    @classmethod
    def table(cls, shape: Shape, layer: int, usual: list[ParameterSpec]) -> list[ParameterSpec]:
        """Its parameters. Layers are dropped, resized and made to match."""
        return usual

    def __init__(self, shape: Shape, layer: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.self_attn = Attention(shape, layer)
        spec = BlockSpec(shape, layer)
        self.has_experts = spec.experts is not None
        self.mlp: nn.Module = (
            Mixture(shape, _gating(shape), dtype) if spec.experts else FeedForward(shape, spec.ffn)
        )
        self.norms = spec.norms
        for name in filter(None, self.norms):
            self.add_module(name, _norm(shape, shape.width))
        self.residual_multiplier = shape.residual_multiplier

    def forward(
        self, x: Tensor, rotation: Rotation, mask: Mask, cache: Cache | None
    ) -> Tensor | tuple[Tensor, Auxiliary]:
        norms, multiplier = self.norms, self.residual_multiplier
        branch = self.normed(x, norms.before_attention).to(self.dtype)
        branch = self.self_attn(branch, rotation, mask, cache)
        x = x + _times(self.normed(branch, norms.after_attention), multiplier)
        branch = self.normed(x, norms.before_mlp)
        branch, routing = (
            self.mlp(branch) if self.has_experts else (self.mlp(branch.to(self.dtype)), None)
        )
        x = x + _times(self.normed(branch, norms.after_mlp), multiplier)
        return x if routing is None else (x, routing)

    def normed(self, x: Tensor, norm: str | None) -> Tensor:
        output: Tensor = x if norm is None else getattr(self, norm)(x)
        return output


def _block(spec: BlockSpec, dtype: torch.dtype) -> nn.Module:
    if plugin := spec.shape.block:
        return fit_to_table(plugin.offered()(spec.shape, spec.layer, dtype), spec)
    return Block(spec.shape, spec.layer, dtype)


class Trunk(nn.Module):
    def __init__(self, shape: Shape, dtype: torch.dtype) -> None:
        super().__init__()
        self.embed_tokens = Embedding(shape.vocab_size, shape.width)
        self.layers = nn.ModuleList(_block(spec, dtype) for spec in shape.blocks())
        self.norm = _norm(shape, shape.width)
        self.embedding_multiplier = shape.embedding_multiplier
        self.logit_divisor = shape.logit_divisor

    def forward(
        self,
        tokens: Tensor,
        layouts: Sequence[tuple[Rotation, Mask]],
        cache: Cache | None,
        auxiliary: list[Auxiliary] | None,
    ) -> Tensor:
        """`layouts` has each layer's rotation and mask."""
        x = _times(self.embed_tokens(tokens).float(), self.embedding_multiplier)
        for block, (rotation, mask) in zip(self.layers, layouts, strict=True):
            x = block(x, rotation, mask, cache)
            if isinstance(x, tuple):
                x, of_block = x
                if auxiliary is not None:
                    auxiliary.append(of_block)
        return _times(self.norm(x), 1 / self.logit_divisor)  # The head is linear.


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
        self.loss.cap = shape.logit_cap
        self.ops = Operations()
        self._layers = [(block.rope, block.window) for block in shape.blocks()]
        self._rotaries = {rope: Rotary(rope) for rope, _ in dict.fromkeys(self._layers) if rope}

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
        positions: Tensor | None = None,
        auxiliary: list[Auxiliary] | None = None,
    ) -> Tensor:
        """The final states of [sequences, length] tokens.

        A token sees only earlier ones with its own number in `documents`, so left padding is a
        document of its own. Positions default to counting from each document's start.
        """
        length = tokens.shape[1]
        if documents is not None and positions is None:
            positions = positions_in_documents(documents)
        if positions is None:
            positions = torch.arange(length, device=tokens.device)[None]

        def mask_of(window: int | None) -> Mask:
            if documents is not None:
                return self.ops.mask(documents, self.dtype, window)
            if (window and window < length) or not self.shape.has_plain_softmax:
                return self.ops.mask(torch.zeros_like(tokens), self.dtype, window)
            return None

        return self.hidden_under(mask_of, tokens, positions, auxiliary=auxiliary)

    def hidden_under(
        self,
        mask_of: MaskOf,
        tokens: Tensor,
        positions: Tensor,
        cache: Cache | None = None,
        auxiliary: list[Auxiliary] | None = None,
    ) -> Tensor:
        """The same under any masks. Layers of one kind share their mask and their rotation."""
        reach = None if cache is None else cache.reaches
        rotations = {rope: own.at(tokens, positions, reach) for rope, own in self._rotaries.items()}
        masks = {window: mask_of(window) for window in {window for _, window in self._layers}}
        layouts = [(rotations[rope] if rope else None, masks[w]) for rope, w in self._layers]
        states: Tensor = self.model(tokens, layouts, cache, auxiliary)
        return states.to(self.dtype)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = F.linear(hidden, self._head().to(hidden.dtype)).float()
        cap = self.shape.logit_cap
        return logits if cap is None else cap * torch.tanh(logits / cap)

    def _head(self) -> Tensor:
        return (self.lm_head or self.model.embed_tokens).table()
