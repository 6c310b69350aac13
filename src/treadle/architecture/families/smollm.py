"""SmolLM3: Llama with layers that have no positions."""

from typing import Any

from treadle.architecture.families.config import Config
from treadle.architecture.families.family import Family
from treadle.architecture.families.gguf import Gguf
from treadle.architecture.families.layer_types import read_window, write_window
from treadle.architecture.shape import Shape
from treadle.architecture.window import shortest_pattern


def _read(config: Config) -> dict[str, Any]:
    # In spite of its name, `no_rope_layers` has 1 for a layer with RoPE.
    has_rope = config.for_each_layer("no_rope_layers", (0, 1)) or [
        (layer + 1) % config.count("no_rope_layer_interval") for layer in range(config.layers)
    ]

    def slides(layer: int) -> bool:
        return bool(config.get("use_sliding_window")) and not has_rope[layer]

    pattern = shortest_pattern(["R" if rope else "N" for rope in has_rope])
    return {"rope_pattern": pattern, "window": read_window(config, slides)}


def _write(shape: Shape) -> dict[str, Any]:
    return {
        "no_rope_layers": [int(block.rope is not None) for block in shape.blocks()],
        "use_sliding_window": shape.window is not None,
        **write_window(shape),
    }


def _gguf(shape: Shape) -> Gguf:
    is_other = any((block.rope is None) != (block.layer % 4 == 3) for block in shape.blocks())
    lacks = {"another rope_pattern than RRRN": is_other}
    return Gguf("smollm3", options=("rope_pattern",), lacks=lacks, pairs_neighbours=True)


SMOLLM3 = Family(
    "smollm3",
    "SmolLM3ForCausalLM",
    defaults={
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "tie_word_embeddings": True,
        "rope_theta": 2e6,
        "no_rope_layer_interval": 4,
    },
    gguf=_gguf,
    keys={"mlp_bias": "mlp_bias"},
    read=_read,
    write=_write,
    has_attention_bias=True,
)
