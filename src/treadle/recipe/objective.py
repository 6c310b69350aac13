"""The section that says what is minimised."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from treadle.errors import RecipeError
from treadle.recipe.data import SourceSpec
from treadle.recipe.rewards import Rewards
from treadle.sections.choices import Choice, PluginName
from treadle.sections.fields import Count, NonNegative, PathOrHubId, Positive, Share
from treadle.sections.marks import Added, Role

if TYPE_CHECKING:
    from treadle.recipe.schema import Recipe

_NEW = Added(2, before=None)
_KEYS = {
    "next_token": (),
    "dpo": ("beta", "length_normalized", "reference_free", "margin", "reference", "revision"),
    "distill": (
        "teacher",
        "revision",
        "beta",
        "temperature",
        "cross_entropy",
        "own_answers",
        "max_tokens",
    ),
    "grpo": (
        *("rewards", "group_size", "max_tokens", "temperature", "beta", "reference", "revision"),
        *("loss_type", "scale_rewards", "mask_truncated"),
    ),
}
_MAX_TOKENS, _GROUP_SIZE = 512, 8
HELD_OUT_METRICS = {
    "dpo": ("val_accuracy", "val_margin"),
    "distill": ("val_divergence",),
    "grpo": ("val_reward",),
}
"""Those of a result's `val_metrics` that tell how well a run did."""


class Objective(Choice):
    """What is minimised. See [DPO and distillation](post-training.md), and [GRPO](grpo.md)."""

    built_in_keys = tuple(dict.fromkeys(key for keys in _KEYS.values() for key in keys))

    name: Annotated[
        Literal["next_token", "dpo", "distill", "grpo"] | PluginName, Added(2, before="next_token")
    ] = "next_token"
    """`next_token` is the cross-entropy of the target tokens. `dpo` learns from pairs of a chosen
    and a rejected answer, `distill` from a teacher, and `grpo` from rewards for its own answers. A
    [plug-in's](plugins.md) objective brings keys of its own."""
    beta: Annotated[NonNegative | None, _NEW] = None
    """For `dpo`: the factor on the log-probabilities. Default: 0.1, or 2 if they are
    length-normalized. For `distill`: from 0, the forward KL divergence and the default, through
    Jensen-Shannon divergences to 1, the reverse KL. For `grpo`: the factor on the divergence from
    the reference. Default: 0, which needs no reference."""
    length_normalized: Annotated[bool | None, _NEW] = None
    """For `dpo`: divide each answer's log-probability by its length. Default: false."""
    reference_free: Annotated[bool | None, _NEW] = None
    """For `dpo`: subtract no reference model's log-probabilities. Default: false."""
    margin: Annotated[NonNegative | None, _NEW] = None
    """For `dpo`: by how much the chosen answer's reward should lead; SimPO's gamma. Default: 0."""
    reference: Annotated[PathOrHubId | None, Role.PLACE, _NEW] = None
    """For `dpo`, and `grpo` with a `beta`: the reference model. Default: `model.from`."""
    teacher: Annotated[PathOrHubId | None, Role.PLACE, _NEW] = None
    """For `distill`: a model with the student's vocabulary."""
    revision: Annotated[str | None, Role.PLACE, _NEW] = None
    """The hub branch, tag or commit of `teacher` or `reference`. The saved recipe records the
    commit."""
    temperature: Annotated[Positive | None, _NEW] = None
    """For `distill`: divides both models' logits. For it and `grpo`: that of the model's own
    answers. Default: 1."""
    cross_entropy: Annotated[Share | None, _NEW] = None
    """For `distill`: the part of the loss that is the data's own cross-entropy. Default: 0."""
    own_answers: Annotated[Share | None, _NEW] = None
    """For `distill`: the part of the rows whose answer the student writes itself. Default: 0."""
    max_tokens: Annotated[Count | None, _NEW] = None
    """For `grpo` and `own_answers`: where the model's own answers are cut off. Default: 512."""
    rewards: Annotated[Rewards, Added(2, before={})] = Field(default={})
    """For `grpo`: the terms of an answer's reward, by name. Default: `final_answer`."""
    group_size: Annotated[Annotated[int, Field(ge=2)] | None, _NEW] = None
    """For `grpo`: answers to each prompt. Default: 8."""
    loss_type: Annotated[Literal["dapo", "grpo", "dr_grpo"] | None, _NEW] = None
    """For `grpo`: what the tokens' losses are [divided by](grpo.md#the-loss). Default:
    `dapo`."""
    scale_rewards: Annotated[bool | None, _NEW] = None
    """For `grpo`: divide advantages by their group's standard deviation. Default: true."""
    mask_truncated: Annotated[bool | None, _NEW] = None
    """For `grpo`: do not train on answers that were cut off. Default: false."""

    @model_validator(mode="after")
    def _keys_fit(self) -> Self:
        for key in () if self.plugin_name else self.built_in_keys:
            if self._states(key) and key not in _KEYS[self.name]:
                raise ValueError(f"{key} has no effect on {self.name}. Leave it out")
        if self.name == "distill" and self.teacher is None:
            raise ValueError("distill needs a teacher")
        if self.name == "distill" and (self.beta or 0) > 1:
            raise ValueError("for distill, beta lies between 0 and 1")
        if self.name == "dpo" and self.beta == 0:
            raise ValueError("for dpo, beta must be above 0")
        if self.reference_free and self.reference:
            raise ValueError("give reference or reference_free, not both")
        if self.name == "distill" and self.max_tokens and not self.own_answers:
            raise ValueError("for distill, max_tokens applies only together with own_answers")
        if self.name == "distill" and self.own_answers and self.cross_entropy:
            raise ValueError("cross_entropy needs the data's answers, and so no own_answers")
        if self.name == "grpo" and self.reference and not self.beta:
            raise ValueError("for grpo, reference applies only with a beta above 0")
        if self.revision and not self.other_model:
            raise ValueError("revision applies only together with teacher or reference")
        return self

    def _states(self, key: str) -> bool:
        return getattr(self, key) not in (None, {})

    def check_beside(self, recipe: "Recipe") -> None:
        """Refuse what the rest of a recipe rules out."""
        if self.name not in ("dpo", "distill", "grpo"):
            return
        if recipe.exchange:
            reason = "packed workers have no room for a second model, for pairs or to generate"
            raise ValueError(f"{recipe.exchange.key} does not combine with {self.name}: {reason}")
        if recipe.data.instance_filter and self.name != "distill":
            reason = "it drops the targets of single rows, not pairs or groups"
            raise ValueError(f"{self.name} does not combine with data.instance_filter: {reason}")
        if recipe.train.z_loss:
            reason = "it is a term of the cross-entropy"
            raise ValueError(f"{self.name} does not combine with train.z_loss: {reason}")
        if self.name == "distill" and recipe.parallel.tensor > 1:
            reason = "a divergence needs each token's logits whole"
            raise ValueError(f"distill does not combine with parallel.tensor: {reason}")
        if self.name == "grpo" and self.beta and not (self.reference or recipe.model.from_):
            raise ValueError("grpo with a beta needs model.from, or objective.reference")
        if self.has_reference and not (self.reference or recipe.model.from_):
            raise ValueError("dpo needs model.from, or objective.reference, or reference_free")

    @property
    def other_model(self) -> str | None:
        return self.teacher or self.reference

    @property
    def has_reference(self) -> bool:
        if self.name == "grpo":
            return bool(self.beta)
        return self.name == "dpo" and not self.reference_free

    @property
    def rows_per_example(self) -> int:
        """How many rows each of `train.batch_size` stands for."""
        if self.name == "grpo":
            return self.group_size or _GROUP_SIZE
        return 2 if self.name == "dpo" else 1

    @property
    def held_out_metrics(self) -> tuple[str, ...]:
        return HELD_OUT_METRICS.get(self.name, ())

    @property
    def scale_of_val_loss(self) -> tuple[Any, ...] | None:
        """What two runs must share for their `val_loss` to compare. None for a cross-entropy."""
        if self.name == "grpo":
            values = self.model_dump() | self.open_defaults()
            rewards = Objective(name="grpo", rewards=values["rewards"]).model_dump_json()
            return rewards, values["max_tokens"]
        if self.name != "dpo":
            return None
        keys = self.model_dump(include=set(_KEYS["dpo"])) | self.open_defaults()
        return tuple(keys.values())

    def open_defaults(self) -> dict[str, Any]:
        """The values of the keys that are left out."""
        defaults: dict[str, Any] = {}
        if self.name == "dpo":
            beta = 2.0 if self.length_normalized else 0.1
            defaults = {"beta": beta, "length_normalized": False, "reference_free": False}
            defaults["margin"] = 0.0
        elif self.name == "distill":
            defaults = {"beta": 0.0, "temperature": 1.0, "cross_entropy": 0.0}
            defaults |= {"max_tokens": _MAX_TOKENS} if self.own_answers else {}
        elif self.name == "grpo":
            defaults = {"rewards": "final_answer", "group_size": _GROUP_SIZE, "beta": 0.0}
            defaults |= {"max_tokens": _MAX_TOKENS, "temperature": 1.0, "loss_type": "dapo"}
            defaults |= {"scale_rewards": True, "mask_truncated": False}
        return {key: value for key, value in defaults.items() if not self._states(key)}

    def reading(self, spec: SourceSpec) -> SourceSpec:
        """A source as this objective reads it."""
        if self.name == "grpo":
            if spec.kind in ("text", "tokens", "pairs") or spec.field:
                raise RecipeError(f"grpo answers prompts, not {spec.kind.replace('auto', 'text')}.")
            return spec.as_prompts()
        if spec.kind == "prompts" and not self.plugin_name:
            raise RecipeError(f"prompts are for objective.name: grpo, not for {self.name}.")
        if self.name != "dpo":
            if spec.kind == "pairs" and not self.plugin_name:
                raise RecipeError(f"pairs are for objective.name: dpo, not for {self.name}.")
            return spec
        if spec.kind in ("text", "tokens"):
            raise RecipeError(f"dpo learns from pairs, not from {spec.kind}.")
        return spec.as_pairs()


def headline(metrics: Mapping[str, Any]) -> str:
    """Those of `HELD_OUT_METRICS` that are among them, to follow a validation loss."""
    keys = (key for keys in HELD_OUT_METRICS.values() for key in keys)
    return "".join(f", {key} {metrics[key]:.4f}" for key in keys if metrics.get(key) is not None)
