"""Granite-MoE: Granite with experts."""

from dataclasses import replace

from treadle.architecture.families.expert_keys import read_experts, write_experts
from treadle.architecture.families.family import Family
from treadle.architecture.families.gguf import Gguf
from treadle.architecture.families.granite import GRANITE
from treadle.architecture.shape import Shape


def _gguf(shape: Shape) -> Gguf:
    dense = GRANITE.gguf(shape)
    return replace(dense, architecture="granitemoe", options=(*dense.options, "experts"))


GRANITE_MOE = Family(
    "granitemoe",
    "GraniteMoeForCausalLM",
    defaults={**GRANITE.defaults, "num_experts_per_tok": 2},
    gguf=_gguf,
    keys={ours: theirs for ours, theirs in GRANITE.keys.items() if ours != "mlp_bias"},
    read=lambda config: read_experts(config, 8),
    write=lambda shape: GRANITE.write(shape) | write_experts(shape),
    modules={
        "mlp.gate": "block_sparse_moe.router.layer",
        "mlp.experts.gate_proj": "block_sparse_moe.input_linear",
        "mlp.experts.up_proj": "block_sparse_moe.input_linear",
        "mlp.experts.down_proj": "block_sparse_moe.output_linear",
    },
    has_attention_bias=True,
)
