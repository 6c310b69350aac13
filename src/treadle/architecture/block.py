"""One layer of the decoder: what it holds, what it computes, and what that costs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple

from treadle.architecture.experts import Experts
from treadle.architecture.parameters import ParameterSpec
from treadle.architecture.rope import Rope
from treadle.architecture.window import letter_at

if TYPE_CHECKING:
    from treadle.architecture.shape import Shape

QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
GATED = ("mlp.up_proj", "mlp.gate_proj")


class Norms(NamedTuple):
    """The names of a block's norms. A name does not always stand for the same place."""

    before_attention: str | None
    after_attention: str | None
    before_mlp: str | None
    after_mlp: str | None


_INPUT, _POST_ATTENTION = "input_layernorm", "post_attention_layernorm"
_PRE_MLP, _POST_MLP = "pre_feedforward_layernorm", "post_feedforward_layernorm"
_NORMS = {
    "before": Norms(_INPUT, None, _POST_ATTENTION, None),
    "after": Norms(None, _POST_ATTENTION, None, _POST_MLP),
    "both": Norms(_INPUT, _POST_ATTENTION, _PRE_MLP, _POST_MLP),
}


@dataclass(frozen=True)
class BlockSpec:
    shape: "Shape"
    layer: int

    @property
    def window(self) -> int | None:
        """How many tokens a query sees, or None for all earlier ones."""
        window = self.shape.window
        return window.size if window and letter_at(window.pattern, self.layer) == "S" else None

    @property
    def rope(self) -> Rope | None:
        shape = self.shape
        if letter_at(shape.rope_pattern, self.layer) == "N":
            return None
        if self.window and shape.window and shape.window.rope_theta:
            return Rope(shape.rope_size, shape.window.rope_theta, None)
        return Rope(shape.rope_size, shape.rope_theta, shape.rope_scaling)

    @property
    def experts(self) -> Experts | None:
        experts = self.shape.experts
        return experts if experts and letter_at(experts.pattern, self.layer) == "E" else None

    @property
    def ffn(self) -> int:
        """The hidden size of its MLP, or of each of its experts."""
        experts, ffn = self.shape.experts, self.shape.ffn
        return experts.dense_ffn or experts.active * ffn if experts and not self.experts else ffn

    @property
    def norms(self) -> Norms:
        return _NORMS[self.shape.norm_placement]

    def table(self) -> list[ParameterSpec]:
        usual, plugin = self.usual_table(), self.shape.block
        return plugin.table(self.shape, self.layer, usual) if plugin else usual

    def usual_table(self) -> list[ParameterSpec]:
        norms = (self.shape.norm(name, self.shape.width) for name in self.norms if name)
        specs = (*self._attention(), *self._mlp(), *norms)
        return [replace(spec, layer=self.layer) for spec in specs]

    @property
    def parameters(self) -> int:
        return sum(spec.values for spec in self.table())

    @property
    def active_parameters(self) -> int:
        """Those that one token goes through."""
        active = self.experts.active if self.experts else 1
        return sum(
            spec.values // spec.size[0] * active if spec.is_per_expert else spec.values
            for spec in self.table()
        )

    def flops_per_token(self, seq_len: int) -> int:
        """Forward and backward, with attention counted over the whole square as PaLM does."""
        keys = min(seq_len, self.window or seq_len)
        return 6 * self.active_parameters + 12 * self.shape.heads * self.shape.head_dim * keys

    def activation_bytes(self, item_size: int, *, is_fused: bool = False) -> int:
        """What it keeps of one token for the backward pass, if matmuls have `item_size`."""
        shape = self.shape
        queries_and_keys = (shape.heads + shape.kv_heads) * shape.head_dim
        attention = 2 * item_size * queries_and_keys  # With the values and the output.
        if is_fused:  # The CPU's fused block keeps the inputs of the norms and the gate.
            return 8 * shape.width + attention + 2 * item_size * shape.ffn
        # A norm keeps its input and its normalised value in fp32, and the next matmul its output.
        norms = (8 * len([name for name in self.norms if name]) + 2 * item_size) * shape.width
        norms += 8 * queries_and_keys * bool(shape.qk_norm)
        mlp = (7 if shape.activation == "clamped_swiglu" else 4) * item_size * self.ffn
        if experts := self.experts:  # Each choice has its own copy of the input and the output.
            mlp = experts.active * (mlp + 2 * item_size * shape.width)
            mlp += 4 * shape.width + 12 * experts.count
        return norms + attention * (2 if shape.qkv_clip else 1) + mlp

    def gpu_activation_bytes(
        self, item_size: int, mode: Literal["eager", "compiled", "frugal"]
    ) -> int:
        """The same on CUDA. `frugal` is compiled under any `activation_memory_budget` below 1."""
        shape = self.shape
        normed = len([name for name in self.norms if name]) * shape.width
        normed += (shape.heads + shape.kv_heads) * shape.head_dim * bool(shape.qk_norm)
        spared = 4 * normed  # A norm is one kernel there, which keeps only its input.
        hidden = self.ffn * (self.experts.active if self.experts else 1)
        if mode != "eager":  # It makes the gate's activation and the stream's middle again.
            spared += item_size * hidden + (4 - item_size) * shape.width
        if mode == "frugal":  # And the gated product, and the inputs of the first matmuls.
            spared += item_size * (hidden + 2 * shape.width)
        return self.activation_bytes(item_size) - spared

    def _attention(self) -> Iterator[ParameterSpec]:
        shape = self.shape
        queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        for module, rows, is_rotated in zip(
            QKV, (queries, keys, keys), (True, True, False), strict=True
        ):
            weight = replace(self._inward(module, rows, QKV), is_rotated=is_rotated)
            yield from _linear(weight, has_bias=shape.qkv_bias)
        output = replace(self._outward("self_attn.o_proj", queries), writes_residual="attention")
        yield from _linear(output, has_bias=shape.output_bias)
        for module, size in (("self_attn.q_norm", queries), ("self_attn.k_norm", keys)):
            if shape.qk_norm == "projection":
                yield replace(shape.norm(module, size), split_dim=0)
            elif shape.qk_norm:
                yield shape.norm(module, shape.head_dim)
        if shape.sinks:
            size = shape.heads
            yield ParameterSpec("self_attn", (size,), "biases", "sinks", start="zeros", split_dim=0)

    def _mlp(self) -> Iterator[ParameterSpec]:
        if (experts := self.experts) is None:
            yield from self._feed_forward()
            return
        router = ParameterSpec("mlp.gate", (experts.count, self.shape.width), "routers")
        yield from _linear(router, has_bias=experts.router_bias)
        for spec in self._feed_forward():
            module, size = spec.module.replace(".", ".experts."), (experts.count, *spec.size)
            whole = replace(spec, split_dim=None, fused_with=())
            yield replace(whole, module=module, size=size, is_per_expert=True)

    def _feed_forward(self) -> Iterator[ParameterSpec]:
        ffn, has_bias = self.ffn, self.shape.mlp_bias
        yield from _linear(self._inward("mlp.gate_proj", ffn, GATED), has_bias=has_bias)
        yield from _linear(self._inward("mlp.up_proj", ffn, GATED), has_bias=has_bias)
        output = replace(self._outward("mlp.down_proj", ffn), writes_residual="mlp")
        yield from _linear(output, has_bias=has_bias)

    def _inward(self, module: str, rows: int, fused_with: tuple[str, ...]) -> ParameterSpec:
        size = (rows, self.shape.width)
        return ParameterSpec(module, size, "matrices", split_dim=0, fused_with=fused_with)

    def _outward(self, module: str, columns: int) -> ParameterSpec:
        return ParameterSpec(module, (self.shape.width, columns), "matrices", split_dim=1)


def _linear(weight: ParameterSpec, *, has_bias: bool) -> list[ParameterSpec]:
    return [weight, weight.bias()] if has_bias else [weight]
