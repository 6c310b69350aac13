"""`adapter_config.json`, and the names of an adapter's tensors."""

import math
import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from treadle.errors import InputError
from treadle.files import read_json
from treadle.formats.description import Place
from treadle.recipe.features import LayerPattern

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."
INNER, OUTER = "lora_A.weight", "lora_B.weight"
ROWS = "token_adapter.trainable_tokens_delta"
"""Whole rows, whatever the name says."""
MERGE_FIRST = "Merge the adapter with PEFT's merge_and_unload(), and save that into a new folder."

# The tensors show what these did, or they act only in training.
_IDLE = re.compile(
    r"target_modules|exclude_modules|layers_to_transform|layers_pattern|modules_to_(save|tie)|bias"
    r"|target_modules_to_tie|lora_dropout|inference_mode|peft_version|auto_mapping|runtime_config"
    r"|megatron_core|qalora_group_size|eva_config|fan_in_fan_out"
)
_Alpha = Annotated[float, Field(allow_inf_nan=False)]
_Ids = list[Annotated[int, Field(ge=0)]]


class AdapterConfig(BaseModel):
    """With PEFT's defaults."""

    model_config = ConfigDict(extra="allow")

    peft_type: Literal["LORA"]
    task_type: Literal["CAUSAL_LM"] | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: int = 8
    lora_alpha: _Alpha = 8
    rank_pattern: dict[LayerPattern, int] | None = None
    alpha_pattern: dict[LayerPattern, _Alpha] | None = None
    use_rslora: bool = False
    # The other starts change the base model too.
    init_lora_weights: bool | Literal["gaussian", "eva", "orthogonal"] = True
    trainable_token_indices: _Ids | dict[str, _Ids] | None = None
    ensure_weight_tying: bool = False

    def rank(self, module: str) -> int:
        return int(_matching(self.rank_pattern, module, self.r))

    def scale(self, module: str) -> float:
        alpha, rank = _matching(self.alpha_pattern, module, self.lora_alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def token_ids(self, module: str) -> list[int]:
        """Those whose rows an embedding or a head has in the adapter."""
        ids = self.trainable_token_indices
        if isinstance(ids, dict):
            return next((own for name, own in ids.items() if module.endswith(name)), [])
        return ids or []


def read_config(place: Place) -> AdapterConfig:
    """Any other setting that is switched on is refused, since it may change the model."""
    stated = read_json(place.folder / CONFIG)
    try:
        config = AdapterConfig.model_validate(stated)
    except ValidationError as error:
        raise _unsupported(place, stated, str(error.errors()[0]["loc"][0])) from error
    for key, value in (config.model_extra or {}).items():
        if value and not _IDLE.fullmatch(key):
            raise _unsupported(place, stated, key)
    return config


def _unsupported(place: Place, stated: dict[str, Any], key: str) -> InputError:
    return InputError(
        f"{place}/{CONFIG}: {key[:60]} is {str(stated.get(key))[:60]!r}, and treadle applies only "
        f"plain LoRA to a causal language model. {MERGE_FIRST}"
    )


def _matching(patterns: dict[str, Any] | None, module: str, default: float) -> float:
    own = (v for name, v in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({name})", module))
    return next(own, default)
