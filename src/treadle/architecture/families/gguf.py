"""What a family's file says of llama.cpp."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from treadle.architecture.parameters import ParameterSpec, stacked
from treadle.architecture.shape import Shape
from treadle.architecture.window import letter_at

_MODULES = {
    "model.embed_tokens": "token_embd",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.down_proj": "ffn_down",
    "mlp.up_proj": "ffn_up",
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_proj": "ffn_gate_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
    "mlp.experts.up_proj": "ffn_up_exps",
    "self_attn": "attn_sinks",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "model.norm": "output_norm",
    "lm_head": "output",
}
NORMS_AFTER = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


@dataclass(frozen=True)
class Gguf:
    """One model, as an architecture of llama.cpp."""

    architecture: str
    options: Collection[str] = ()
    """The keys of `Shape.options` that the architecture computes. The others are refused."""
    rope_types: Collection[str] = ("linear", "yarn")
    lacks: Mapping[str, object] = field(default_factory=dict)
    """What else it cannot compute, each with whether this model has it."""
    pattern: str | None = None
    """Its sliding layers. Without any, it runs a windowed model up to the window's length."""
    settings: Mapping[str, int | float] = field(default_factory=dict)
    """Its own keys in the file, less the architecture's name."""
    modules: Mapping[str, str] = field(default_factory=dict)
    """Its names for modules, where they are not Llama's. Those that share a name are stacked."""
    pairs_neighbours: bool = False
    """Whether RoPE turns neighbouring rows together. We pair the halves of a head."""
    needs_head: bool = False
    """Whether a tied embedding must be stored again as the head."""
    may_round_yarn: bool = False
    """llama.cpp always truncates YaRN's bounds. Whether it does so to the published models too."""

    def tensors(self, shape: Shape) -> dict[str, list[ParameterSpec]]:
        """Each tensor of the file, with the parameters whose rows it holds."""
        tensors = stacked(shape.table().values(), self._name)
        if self.needs_head and shape.tie_embeddings:
            tensors[self._name(shape.head())] = shape.vocabulary_tables()
        return tensors

    def context(self, shape: Shape, context: int) -> int:
        """How far llama.cpp computes what the model does."""
        return min(context, shape.window.size) if shape.window and not self.pattern else context

    def lacking(self, shape: Shape) -> Iterator[str]:
        """What this model has, and the architecture does not."""
        yield from (key for key in shape.options() if key not in (*self.options, "window"))
        yield from (what for what, is_needed in self.lacks.items() if is_needed)
        if self.pattern and any(
            bool(block.window) != (letter_at(self.pattern, block.layer) == "S")
            for block in shape.blocks()
        ):
            yield f"another window.pattern than {self.pattern}"
        if scaling := shape.rope_scaling:
            if scaling.name not in self.rope_types:
                yield f"the rope_scaling {scaling.name}"
            is_usual = (scaling.beta_fast, scaling.beta_slow) == (32, 1)
            is_usual &= scaling.truncate or self.may_round_yarn
            is_usual &= math.isclose(scaling.magnitude, scaling.usual_magnitude, rel_tol=1e-4)
            if scaling.name == "yarn" and not is_usual:
                yield "a YaRN whose beta_fast, beta_slow, truncate or attention_factor is unusual"

    def _name(self, spec: ParameterSpec) -> str:
        block = "" if spec.layer is None else f"blk.{spec.layer}."
        module = self.modules.get(spec.module) or _MODULES[spec.module]
        return f"{block}{module}.{'bias' if spec.attribute == 'bias' else 'weight'}"
