"""One run for each method, all of the same length, as a campaign."""

from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

from treadle.campaign.grid.definition import Execution
from treadle.campaign.trials.runner import open_runner
from treadle.campaign.trials.trial import Trial, TrialResult, without_reports
from treadle.errors import RecipeError
from treadle.files import json_sha256
from treadle.formats.find import StoredModel
from treadle.launch.slurm.options import SlurmOptions
from treadle.recipe.migration import stored_identity
from treadle.recipe.overrides import Overrides, apply_overrides, flatten, parse_overrides
from treadle.recipe.schema import Recipe, is_under
from treadle.study.folder import StudyFolder

_WEIGHTS = {"material": 8, "documents": 1, "general": 1}
_FEWEST_STEPS = 100
_SHORT_STUDY = 1_000_000


def study_recipe(
    model: StoredModel,
    folder: StudyFolder,
    method: str,
    tokens: int,
    general: Path | None,
    overrides: Overrides,
) -> Recipe:
    """It reads `tokens` of the material. All but the material's path is the same for any method."""
    paths = {"material": folder.material(method), "documents": folder.documents, "general": general}
    sources = {n: {"path": str(p), "weight": _WEIGHTS[n]} for n, p in paths.items() if p}
    stated = flatten(parse_overrides(overrides))
    for key in stated:
        if is_under(key, ["model.from", "model.revision", "data.sources.material.path"]):
            raise RecipeError(f"{key} is the study's own to set. Leave it out.")
    rate = 0.06 / model.shape.width * (5 if any(is_under(key, ["lora"]) for key in stated) else 1)
    values: dict[str, Any] = {
        "model": {"from": model.name},
        "data": {
            "sources": sources,
            "document_masking": True,
            "validation_fraction": 0,
            "withhold": {"general": str(folder.general)} if general else {},
        },
        "optimizer": {"lr": float(f"{rate:.2g}"), "weight_decay": 0.01},
        "schedule": {"name": "linear"},
        "checkpoint": {"keep": 1},
    }
    draft = Recipe.from_dict(apply_overrides(values, stated), origin="study")
    sized = apply_overrides(values, _sizes(draft, tokens, model.context, stated))
    recipe = Recipe.from_dict(apply_overrides(sized, stated), origin="study")
    if recipe.data.validation_fraction != 0 and not recipe.data.given_validation:
        raise RecipeError("No document is held out from a study. Name a data.validation file.")
    return without_reports(recipe)


def _sizes(draft: Recipe, tokens: int, context: int, stated: Container[str]) -> dict[str, int]:
    """The default length, rows and batch, which follow whatever the user has set of the others."""
    weights = draft.data.weights or {}
    if not weights.get("material"):
        raise RecipeError("A study trains on its material. Give that source a weight above 0.")
    total = draft.train.tokens or int(tokens * sum(weights.values()) / weights["material"])
    usual = min(context, 256 if total < _SHORT_STUDY else 1024)
    seq_len = draft.data.seq_len if "data.seq_len" in stated else usual
    return {
        "data.seq_len": seq_len,
        "train.tokens": max(total, seq_len),
        "train.batch_size": max(1, min(32, total // (seq_len * _FEWEST_STEPS))),
    }


def train_all(
    recipes: Mapping[str, Recipe], folder: StudyFolder, jobs: int | None, slurm: SlurmOptions | None
) -> dict[str, TrialResult]:
    """A run is named after its recipe and data, so a change starts another and spoils none."""
    with open_runner(folder.campaign, Execution(jobs=jobs), slurm) as runner:
        trials = {}
        for method, recipe in recipes.items():
            identity = json_sha256([stored_identity(recipe), runner.checks.facts(recipe).identity])
            trials[method] = Trial(f"{method}-{identity[:8]}", recipe)
        results = runner.run(list(trials.values()), pilot=False)
    return {method: results[trial.name] for method, trial in trials.items()}
