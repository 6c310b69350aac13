"""The recipe as a whole."""

import os
from collections.abc import Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from treadle.recipe.data import Data
from treadle.recipe.features import Float8, Lora, Parallel, Quantize
from treadle.recipe.housekeeping import Checkpoint, Eval, Logging
from treadle.recipe.migration import has_unstated_window, migrated
from treadle.recipe.model import Model
from treadle.recipe.objective import Objective
from treadle.recipe.overrides import Overrides, apply_overrides, flatten
from treadle.recipe.plugin_uses import check_names
from treadle.recipe.stages import Stage, check_stages
from treadle.recipe.training import Optimizer, Schedule, Train
from treadle.recipe.validation import dotted_keys, validate
from treadle.recipe.workers import Diloco, Gossip
from treadle.recipe.yaml_files import dump_yaml, read_yaml
from treadle.sections.choices import PluginName
from treadle.sections.fields import PathOrHubId, Section, stated_values
from treadle.sections.marks import EDITION, Added, Role, deciding_keys

TokenText = Annotated[str, Field(pattern=r"\S", max_length=256)]
PluginVersion = Annotated[str, Field(pattern=r"^[^\x00-\x1f]+@sha256:[0-9a-f]{64}$")]

_NOT_WITH_WORKERS = {
    "parallel.replicate": "the workers are the replicas",
    "parallel.tensor": "a message is coded by rows, which a split matrix has only in pieces",
    "parallel.cpu_offload": "workers exchange weights from the device",
    "quantize": "the mean of few-level weights is not a few-level model",
    "float8": "torchao has no batched float8 product",
    "lora": "the mean of low-rank factors is not the mean of their products",
}
_CONFLICTS = (
    ("gossip", "diloco", "workers have one way to exchange their weights"),
    *((key, *other) for key in ("gossip", "diloco") for other in _NOT_WITH_WORKERS.items()),
    ("train.average", "lora", "the mean of low-rank factors is not the mean of their products"),
    ("train.average", "quantize", "the mean of few-level weights is not a few-level model"),
    ("model.block", "gossip", "a plug-in's block is not written for packed workers"),
    ("model.block", "diloco", "a plug-in's block is not written for packed workers"),
    ("model.block", "parallel.tensor", "a plug-in's block is not written for split matrices"),
    ("lora", "quantize", "merging the additions would move the weights off their levels"),
    ("lora", "parallel.tensor", "the low-rank factors are not split"),
    ("model.experts", "parallel.tensor", "the experts' matrices are not split"),
    ("model.experts", "float8", "the experts' grouped products have no float8 form"),
    ("model.experts", "quantize", "the experts' stacked matrices have no few-level form"),
)


class Recipe(Section):
    """Everything that decides a run. Only `model` and `data.sources` are required."""

    defaults: int = Field(EDITION, ge=1, le=EDITION, strict=True)
    """The edition of the defaults for the keys that are left out. A run, campaign or search that
    has begun keeps its own."""
    seed: Annotated[int, Role.NOT_COMPILED] = Field(42, ge=0, lt=2**63)
    """Decides the initial weights and the order of the data."""
    model: Model
    tokenizer: Annotated[PathOrHubId | None, Role.PLACE] = None
    """A folder, file or hub id, or `bytes`. Default: that of `model.from`, else that of prepared
    sources, else `bytes`."""
    tokenizer_revision: Annotated[str | None, Role.PLACE] = None
    """The hub branch, tag or commit of `tokenizer`. The saved recipe records the commit."""
    chat_template: Annotated[Literal["builtin"] | PathOrHubId | None, Role.PLACE] = Field(
        None, union_mode="left_to_right"
    )
    """A Jinja file, a model whose template to take, or `builtin`. The trained model keeps it.
    Default: the tokenizer's, else `builtin`."""
    special_tokens: Annotated[list[TokenText], Added(2, before=[])] = Field(default_factory=list)
    """Texts that each become one token, in the data and in the chat template. The embedding grows
    to hold them."""
    data: Data
    objective: Objective = Field(default_factory=Objective)
    train: Train = Field(default_factory=Train)
    optimizer: Annotated[Optimizer, Role.NOT_COMPILED] = Field(default_factory=Optimizer)
    schedule: Annotated[Schedule, Role.TIMELINE, Role.NOT_COMPILED] = Field(
        default_factory=Schedule
    )
    stages: Annotated[list[Stage], Role.TIMELINE, Added(2, before=[])] = Field(default_factory=list)
    """Changes to the source weights, the sequence length and the batch size along the run."""
    checkpoint: Annotated[Checkpoint, Role.HOUSEKEEPING, Role.NOT_COMPILED] = Field(
        default_factory=Checkpoint
    )
    eval: Annotated[Eval, Role.HOUSEKEEPING] = Field(default_factory=Eval)
    logging: Annotated[Logging, Role.HOUSEKEEPING, Role.NOT_COMPILED] = Field(
        default_factory=Logging
    )
    parallel: Annotated[Parallel, Role.HARDWARE] = Field(default_factory=Parallel)
    float8: Float8 | None = None
    quantize: Quantize | None = None
    gossip: Gossip | None = None
    diloco: Annotated[Diloco | None, Added(2, before=None)] = None
    lora: Lora | None = None
    hooks: Annotated[dict[PluginName, dict[str, Any]], Added(2, before={})] = {}
    """[Plug-ins'](plugins.md) hooks by name, each with its options."""
    plugins: Annotated[dict[str, PluginVersion], Added(2, before={})] = {}
    """Written by treadle: the name and hash of the [plug-in](plugins.md) behind each name that
    needs one. Another version is refused. Nothing is ever loaded from here."""

    @model_validator(mode="after")
    def _names_exist(self) -> Self:
        check_names(self)
        return self

    @model_validator(mode="after")
    def _features_combine(self) -> Self:
        for first, second, reason in _CONFLICTS:
            if self._uses(first) and self._uses(second):
                raise ValueError(f"{first} does not combine with {second}: {reason}")
        sizes = {f"stages.{n}.batch_size": stage.batch_size for n, stage in enumerate(self.stages)}
        for key, size in ({"train.batch_size": self.train.batch_size} | sizes).items():
            if self.exchange and size and size % self.workers:
                raise ValueError(
                    f"{self.exchange.key}.workers ({self.workers}) must divide {key} ({size})"
                )
        check_stages(self.stages, self.data)
        if self.float8 and self.lora and self.lora.base in ("bf16", "nf4"):
            raise ValueError(
                f"float8 does not combine with lora.base: {self.lora.base}: the backward pass of "
                "narrow weights is not torchao's. With lora.base: auto, bf16 runs hold them in bf16"
            )
        if self.lora and self.model.from_ is None:
            raise ValueError("lora adds to trained weights, so it needs model.from")
        self.objective.check_beside(self)
        return self

    def _uses(self, key: str) -> bool:
        value: object = reduce(getattr, key.split("."), self)
        return value is True or value not in (None, False, "auto", 1)

    @property
    def exchange(self) -> Gossip | Diloco | None:
        """How the workers exchange their weights, if they have their own."""
        return self.gossip or self.diloco

    @property
    def workers(self) -> int:
        """How many sets of weights are trained."""
        return self.exchange.workers if self.exchange else 1

    @property
    def best_checkpoints(self) -> int:
        """How many checkpoints are kept for their validation loss."""
        return max(self.checkpoint.keep_best, int(self.train.final_model == "best"))

    @property
    def has_late_phase(self) -> bool:
        """Whether a run is as a longer one would be, up to a decay, a stage or a final mean."""
        schedule, average = self.schedule, self.train.average
        is_open_ended = schedule.steps is not None or schedule.name not in ("cosine", "linear")
        has_late_stage = is_open_ended and any(stage.from_ for stage in self.stages)
        return schedule.name == "wsd" or has_late_stage or bool(average and average.last)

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
        values = apply_overrides(migrated(values), overrides)
        edition = next((n for n in range(1, EDITION) if n == values.get("defaults")), EDITION)
        return validate(cls, values, folder=folder, origin=origin, edition=edition)

    def with_overrides(self, overrides: Overrides) -> Self:
        """A copy with `["train.steps=100"]` or `{"train.steps": 100}` applied."""
        return self.from_dict(stated_values(self), overrides)

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True)

    def to_yaml(self) -> str:
        """The recipe in full, less the keys that are null by default and null here."""
        values = self.model_dump(mode="json", by_alias=True, exclude_none=True)
        for name, section in self:
            fields = type(section).model_fields if isinstance(section, Section) else {}
            for key, field in fields.items():
                if getattr(section, key) is None and field.default is not None:
                    values[name][field.alias or key] = None
        return dump_yaml(values)

    def identity(self) -> dict[str, Any]:
        """The dotted keys and values that decide the result.

        Where the data, the tokenizer and the base model lie is left out: fingerprints say what
        they are.
        """
        values = flatten(self.to_dict())
        if self.model.is_local:
            values["model.from"] = "a local model"
        keys = [key for key in deciding_keys(self) if key != "defaults"]
        if has_unstated_window(self):
            keys = [key for key in keys if not key.startswith("model.window.")]
        if self.train.final_model == "best":
            keys += keys_with(Role.SELECTION)
        return {key: values[key] for key in keys}


def keys_with(*roles: Role) -> tuple[str, ...]:
    """The dotted keys and sections of a recipe that are marked with one of `roles`."""
    return tuple(key for role in roles for key in dotted_keys(Recipe, role=role))


HARDWARE_KEYS = keys_with(Role.HARDWARE)


def with_edition(recipe: Recipe, edition: int) -> Recipe:
    """The recipe with that edition's defaults, unless it names an edition itself."""
    is_named = "defaults" in recipe.model_fields_set
    return recipe if is_named else recipe.with_overrides({"defaults": edition})


def is_under(key: str, prefixes: Sequence[str]) -> bool:
    """Whether a dotted key is one of `prefixes` or lies inside one."""
    return any(key == prefix or key.startswith(f"{prefix}.") for prefix in prefixes)
