"""The family of shapes that no published one holds. Only treadle opens its models."""

from treadle.architecture.families.family import Family
from treadle.architecture.families.gguf import Gguf

OWN = Family(
    "treadle",
    "TreadleForCausalLM",
    defaults={},
    gguf=lambda _shape: Gguf("llama"),
    read=lambda config: config.section("shape"),
    write=lambda shape: {"shape": shape.model_dump(mode="json"), "rope_scaling": None},
)
