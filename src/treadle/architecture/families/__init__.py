"""What other programs call the models that treadle can train. Each family has a file."""

from treadle.architecture.families.llama import LLAMA
from treadle.architecture.families.mistral import MISTRAL
from treadle.architecture.families.qwen import QWEN2, QWEN3

FAMILIES = {family.model_type: family for family in (LLAMA, MISTRAL, QWEN2, QWEN3)}
