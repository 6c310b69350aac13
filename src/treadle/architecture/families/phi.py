"""Phi-3 and Phi-4: Llama with stacked matrices, partly turned heads and LongRoPE."""

from treadle.architecture.block import GATED, QKV
from treadle.architecture.families.family import Family
from treadle.architecture.families.gguf import Gguf
from treadle.architecture.families.layer_types import read_window_of_all, write_window_of_all
from treadle.architecture.shape import Shape


def _gguf(shape: Shape) -> Gguf:
    is_other = shape.heads * shape.head_dim != shape.width
    return Gguf(
        "phi3",
        options=("rope_fraction",),
        rope_types=("longrope",),
        lacks={"another head_dim than width / heads": is_other},
        settings={"attention.sliding_window": 0},
        modules=dict.fromkeys(QKV, "attn_qkv") | dict.fromkeys(GATED, "ffn_up"),
    )


PHI3 = Family(
    "phi3",
    "Phi3ForCausalLM",
    defaults={
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    },
    gguf=_gguf,
    keys={"rope_fraction": "partial_rotary_factor"},
    read=read_window_of_all,
    write=write_window_of_all,
    modules=dict.fromkeys(QKV, "self_attn.qkv_proj") | dict.fromkeys(GATED, "mlp.gate_up_proj"),
    rope_types=dict.fromkeys(("longrope", "su", "yarn"), "longrope"),
)
