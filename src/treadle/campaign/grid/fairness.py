"""Whether a campaign's runs can be compared: on one scale, on one text, and over real seeds."""

from collections.abc import Sequence
from contextlib import suppress

from treadle.campaign.grid.definition import Campaign
from treadle.campaign.grid.metric import BITS_PER_BYTE, OF_OBJECTIVES, TEST_LOSS, VAL_LOSS, Metric
from treadle.data.corpus import prepared_tokenizer
from treadle.errors import InputError, RecipeError
from treadle.evals.tasks import task_labels
from treadle.files import json_sha256
from treadle.recipe.schema import Recipe
from treadle.text.tokenizer import load_tokenizer


def choose_metric(campaign: Campaign, recipes: Sequence[Recipe]) -> Metric:
    default = BITS_PER_BYTE if campaign.metric is None and _tokenizers_differ(recipes) else VAL_LOSS
    if all(one.objective.name == "dpo" for one in recipes) and _losses_differ(recipes):
        default = "val_accuracy"
    metric = Metric.named(campaign.metric or default, campaign.maximize)
    for recipe in recipes:
        objective = recipe.objective
        is_unmeasured = metric.name == BITS_PER_BYTE and objective.scale_of_val_loss is not None
        if is_unmeasured or metric.name in {*OF_OBJECTIVES} - {*objective.held_out_metrics}:
            raise RecipeError(f"metric: the objective {objective.name} has no {metric.name}.")
        if metric.task and not metric.label_among(task_labels(recipe.eval.tasks)):
            raise RecipeError(f"metric: {metric.name} needs {metric.task} among eval.tasks.")
    return metric


def with_same_held_out_text(recipes: list[Recipe]) -> list[Recipe]:
    """A share of the tokens would be more passages for one tokenizer than for another."""
    if any(one.data.given_validation for one in recipes) or not _tokenizers_differ(recipes):
        return recipes
    return [one.with_overrides({"data.validation_by": "passages"}) for one in recipes]


def unfairness(metric: Metric, recipes: Sequence[Recipe], seeds: int) -> str | None:
    """Why a ranking of these settings would mislead."""
    if metric.is_per_token and _tokenizers_differ(recipes):
        return (
            f"The settings have different tokenizers, so their {metric.name}, which is per token, "
            f"does not compare. Set `metric: {BITS_PER_BYTE}`."
        )
    follows_scale = not metric.task and metric.name != "val_accuracy"
    if follows_scale and _losses_differ(recipes):
        return (
            f"The settings have different objectives, rewards or references, so their "
            f"{metric.name} does not compare. Rank by a benchmark, or DPO by `val_accuracy`."
        )
    if metric.name == "val_divergence" and len({_divergence(one) for one in recipes}) > 1:
        return f"The settings measure different divergences. Set `metric: {VAL_LOSS}`."
    if len({_scored_text(recipe, metric) for recipe in recipes}) > 1:
        key = "data.test" if metric.name == TEST_LOSS else "data.validation"
        return f"Each setting would be scored on other text. Give them all one {key}."
    return next(filter(None, map(why_seeds_agree, recipes)), None) if seeds > 1 else None


def why_seeds_agree(recipe: Recipe) -> str | None:
    carry = recipe.model.carry
    if not carry.data or (recipe.lora and not carry.optimizer):  # New adapters follow the seed.
        return None
    return (
        "With model.carry.data, every seed starts from the same weights and reads the same rows, "
        "so the seeds would measure no noise. Leave carry.data out."
    )


def _losses_differ(recipes: Sequence[Recipe]) -> bool:
    def scale(recipe: Recipe) -> object:
        objective = recipe.objective
        counts = objective.has_reference and objective.name == "dpo"
        reference = counts and (objective.reference or recipe.model.from_)
        return objective.scale_of_val_loss, reference

    return len(set(map(scale, recipes))) > 1


def _divergence(recipe: Recipe) -> object:
    objective = recipe.objective
    return objective.teacher, objective.beta or 0, objective.temperature or 1


def _tokenizers_differ(recipes: Sequence[Recipe]) -> bool:
    if len({frozenset(one.special_tokens) for one in recipes}) > 1:
        return True
    names = {
        (one.tokenizer or one.model.from_ or prepared_tokenizer(one), one.tokenizer_revision)
        for one in recipes
    }
    if len(names) > 1:
        with suppress(InputError):  # A replay needs no tokenizer, so the names must do.
            loaded = (load_tokenizer(name or "bytes", revision) for name, revision in names)
            return len({tokenizer.fingerprint for tokenizer in loaded}) > 1
    return len(names) > 1


def _scored_text(recipe: Recipe, metric: Metric) -> str | None:
    if metric.task:
        return None
    data = recipe.data
    if named := data.test if metric.name == TEST_LOSS else data.validation:
        return named.model_dump_json()
    if data.validation_sets and metric.name != TEST_LOSS:
        sets = data.validation_sets.items()
        return json_sha256({n: s.model_dump_json() for n, s in sets if metric.source in (None, n)})
    parts = {
        name: source.model_dump(mode="json", exclude={"weight", "loop_drills"})
        for name, source in data.sources.items()
        if metric.source in (None, name)
    }
    return json_sha256([parts, data.validation_fraction, data.validation_by])
