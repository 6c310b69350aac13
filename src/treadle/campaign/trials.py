"""A trial is a recipe under a name. Campaigns and mixture searches both hand them to a runner."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from treadle.campaign.folder import Branch, CampaignFolder, Receipt
from treadle.files import json_sha256
from treadle.launch.slurm.job import Job
from treadle.launch.slurm.options import SlurmOptions
from treadle.parallel.layout import check_layout
from treadle.recipe.schema import Recipe
from treadle.run_folder import RunFolder
from treadle.training.memory import GIB, checkpoint_bytes
from treadle.training.preflight import preflight
from treadle.training.resolve import resolve_offline


@dataclass(frozen=True)
class Trial:
    name: str
    """A plain file name, which stands for this recipe for good."""
    recipe: Recipe
    parent: Branch | None = None


@dataclass(frozen=True)
class TrialResult:
    status: str
    """`finished`, `diverged`, `failed`, or `waiting` if the pilot failed before it could start."""
    run: RunFolder
    receipt: Receipt | None
    reason: str | None
    """Why it failed, and where its log is."""


@dataclass(frozen=True)
class DataFacts:
    identity: str
    has_validation: bool


def without_reports(recipe: Recipe) -> Recipe:
    """Unless it asks for them. A short run's report and samples can outlast its training."""
    off = {"report": False, "samples": 0}
    asked = recipe.logging.model_fields_set
    return recipe.with_overrides({f"logging.{key}": off[key] for key in off.keys() - asked})


def stored_gib(recipe: Recipe) -> tuple[float, float]:
    """The size of one checkpoint, and that of `model/`."""
    recipe = resolve_offline(recipe)
    return checkpoint_bytes(recipe) / GIB, 4 * recipe.model.shape().parameters / GIB


def check_recipes(recipes: Sequence[Recipe], slurm: SlurmOptions | None) -> list[DataFacts]:
    """Refuse what would fail in the queue, and tokenize once for all the jobs."""
    checked: dict[str, DataFacts] = {}
    others = dict.fromkeys(("seed", "optimizer", "schedule"))
    keys = [json_sha256(recipe.to_dict() | others) for recipe in recipes]
    for key, recipe in zip(keys, recipes, strict=True):
        if key not in checked:
            prepared = preflight(recipe)
            check_layout(prepared.recipe, slurm.processes if slurm else 1)
            checked[key] = DataFacts(prepared.identity["data"], bool(prepared.corpus.validation))
    return [checked[key] for key in keys]


def trial_job(
    folder: CampaignFolder, name: str, options: SlurmOptions, code: Path | None = None
) -> Job:
    arguments = ("campaign", "work", str(folder.path.resolve()), name)
    run = folder.run(name).path.resolve()
    return Job(folder.slurm_job(name), arguments, options, code=code, run=run)
