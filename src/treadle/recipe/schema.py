"""The recipe as a whole."""

import os
from collections.abc import Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any, Self

from pydantic import Field, model_validator

from treadle.recipe.data import Data
from treadle.recipe.features import Float8, Gossip, Lora, Parallel, Quantize
from treadle.recipe.fields import PathOrHubId, Section
from treadle.recipe.housekeeping import Checkpoint, Eval, Logging
from treadle.recipe.model import Model
from treadle.recipe.overrides import Overrides, apply_overrides, flatten
from treadle.recipe.training import Optimizer, Schedule, Train
from treadle.recipe.validation import validate
from treadle.recipe.yaml_files import dump_yaml, read_yaml

HARDWARE_KEYS = (
    "parallel",
    "train.micro_batch_size",
    "train.compile",
    "train.device",
    "train.kernels",
    "train.recompute_every",
    "train.activation_memory_budget",
    "train.tf32",
    "train.reduced_precision_reduction",
)
HOUSEKEEPING_KEYS = (
    "checkpoint",
    "eval",
    "logging",
    "data.cache_dir",
    "train.time_limit",
    "train.max_bad_steps",
)

_CONFLICTS = (
    ("gossip", "parallel.shard", "each worker keeps a whole model"),
    ("gossip", "parallel.tensor", "each worker keeps a whole model"),
    ("gossip", "parallel.replicate", "the workers are the replicas"),
    ("gossip", "parallel.cpu_offload", "workers exchange weights from the device"),
    ("gossip", "quantize", "the mean of few-level weights is not a few-level model"),
    ("gossip", "float8", "torchao has no batched float8 product"),
    ("gossip", "lora", "the mean of low-rank factors is not the mean of their products"),
    ("lora", "quantize", "merging the additions would move the weights off their levels"),
    ("lora", "parallel.tensor", "the low-rank factors are not split"),
)


class Recipe(Section):
    """Everything that decides a run. Only `model` and `data.sources` are required."""

    seed: int = Field(42, ge=0, lt=2**63)
    """Decides the initial weights and the order of the data."""
    model: Model
    tokenizer: PathOrHubId | None = None
    """A folder, file or hub id, or `bytes`. Default: that of `model.from`, else that of prepared
    sources, else `bytes`."""
    tokenizer_revision: str | None = None
    """The hub branch, tag or commit of `tokenizer`. The saved recipe records the commit."""
    data: Data
    train: Train = Field(default_factory=Train)
    optimizer: Optimizer = Field(default_factory=Optimizer)
    schedule: Schedule = Field(default_factory=Schedule)
    checkpoint: Checkpoint = Field(default_factory=Checkpoint)
    eval: Eval = Field(default_factory=Eval)
    logging: Logging = Field(default_factory=Logging)
    parallel: Parallel = Field(default_factory=Parallel)
    float8: Float8 | None = None
    quantize: Quantize | None = None
    gossip: Gossip | None = None
    lora: Lora | None = None

    @model_validator(mode="after")
    def _features_combine(self) -> Self:
        for first, second, reason in _CONFLICTS:
            if self._uses(first) and self._uses(second):
                raise ValueError(f"{first} does not combine with {second}: {reason}")
        if self.gossip and self.train.batch_size % self.gossip.workers:
            raise ValueError(
                f"gossip.workers ({self.gossip.workers}) must divide "
                f"train.batch_size ({self.train.batch_size})"
            )
        if self.lora and self.model.from_ is None:
            raise ValueError("lora adds to trained weights, so it needs model.from")
        return self

    def _uses(self, key: str) -> bool:
        value: object = reduce(getattr, key.split("."), self)
        return value is True or value not in (None, False, "auto", 1)

    @property
    def best_checkpoints(self) -> int:
        """How many checkpoints are kept for their validation loss."""
        return max(self.checkpoint.keep_best, int(self.train.final_model == "best"))

    @classmethod
    def load(cls, path: str | os.PathLike[str], overrides: Overrides = ()) -> Self:
        """Read a YAML or JSON file, then apply `KEY=VALUE` overrides."""
        file = Path(path)
        return cls.from_dict(read_yaml(file), overrides, folder=file.parent, origin=str(file))

    @classmethod
    def from_dict(
        cls,
        values: Mapping[str, Any],
        overrides: Overrides = (),
        *,
        folder: Path | None = None,
        origin: str = "recipe",
    ) -> Self:
        """Check nested values. Paths are relative to `folder`; errors start with `origin`."""
        return validate(cls, apply_overrides(values, overrides), folder=folder, origin=origin)

    def with_overrides(self, overrides: Overrides) -> Self:
        """A copy with `["train.steps=100"]` or `{"train.steps": 100}` applied."""
        return self.from_dict(self.to_dict(), overrides)

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True)

    def to_yaml(self) -> str:
        """The recipe in full, less the keys that are null by default and null here."""
        values = self.model_dump(mode="json", by_alias=True, exclude_none=True)
        null_matters = {
            "optimizer.clip": self.optimizer.clip,
            "logging.gc_every": self.logging.gc_every,
        }
        return dump_yaml(apply_overrides(values, null_matters))

    def identity(self) -> dict[str, Any]:
        """The dotted keys and values that decide the result.

        Where the data and the tokenizer lie is left out: fingerprints say what they are.
        """
        ignored = (*HARDWARE_KEYS, *HOUSEKEEPING_KEYS, "tokenizer", "tokenizer_revision")
        momentum = self.optimizer.momentum_for(from_model=self.model.from_ is not None)
        return {
            key: value
            for key, value in (flatten(self.to_dict()) | {"optimizer.momentum": momentum}).items()
            if not is_under(key, ignored)
            and not (key.startswith("data.") and key.endswith(".path"))
            and not (key.endswith(".loop_drills") and not value)
        }


def is_under(key: str, prefixes: Sequence[str]) -> bool:
    """Whether a dotted key is one of `prefixes` or lies inside one."""
    return any(key == prefix or key.startswith(f"{prefix}.") for prefix in prefixes)
