"""A trial is a recipe under a name. Campaigns and mixture searches both hand them to a runner."""

from dataclasses import dataclass
from pathlib import Path

from treadle.campaign.benchmarks import benchmark_fingerprints
from treadle.campaign.trials.folder import Branch, CampaignFolder, Receipt
from treadle.checkpoint.reader import open_checkpoint
from treadle.files import json_sha256
from treadle.formats.find import find_model
from treadle.launch.frozen_code import frozen_plugin_flags
from treadle.launch.slurm.job import Job
from treadle.launch.slurm.memory import training_gib
from treadle.launch.slurm.options import SlurmOptions
from treadle.parallel.layout import check_layout
from treadle.planning.memory import GIB, checkpoint_bytes
from treadle.planning.preflight import preflight
from treadle.planning.resolve import resolve_offline
from treadle.recipe.overrides import flatten
from treadle.recipe.schema import Recipe, is_under
from treadle.recipe.training import LENGTH_KEYS
from treadle.run_folder import RunFolder

_NO_INPUT = ("seed", "optimizer", "schedule", "checkpoint", *(f"train.{k}" for k in LENGTH_KEYS))
"""Keys that decide nothing of what a run downloads or tokenizes."""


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
    validation: list[str]
    """The names of its sources."""
    has_test: bool
    commits: dict[str, str]
    """Of what comes from the hub, by recipe key."""
    benchmarks: dict[str, str]
    """The fingerprints of `eval.tasks`, by label."""


class Checks:
    """Refuses what would fail in the queue, and downloads and tokenizes once for all the jobs."""

    def __init__(self, slurm: SlurmOptions | None, *, is_dry_run: bool = False) -> None:
        self._slurm, self._is_dry_run = slurm, is_dry_run
        self._processes = slurm.processes if slurm else 1
        self._checked: dict[str, DataFacts] = {}

    def facts(self, recipe: Recipe) -> DataFacts:
        keys = flatten(recipe.to_dict()).items()
        key = json_sha256(
            {k: v for k, v in keys if not (is_under(k, _NO_INPUT) or k.endswith(".weight"))}
        )
        if key not in self._checked:
            if self._slurm and not self._checked:
                self._slurm.check_device(recipe.train.device, is_dry_run=self._is_dry_run)
            prepared = preflight(recipe)
            check_layout(prepared.recipe, self._processes)
            corpus, commits = prepared.corpus, hub_commits(prepared.recipe)
            self._checked[key] = DataFacts(
                prepared.identity["data"],
                list(corpus.validation),
                bool(corpus.test),
                commits,
                benchmark_fingerprints(recipe),
            )
        return self._checked[key]


def hub_commits(resolved: Recipe) -> dict[str, str]:
    keys = flatten(resolved.to_dict()).items()
    return {key: value for key, value in keys if key.endswith("revision") and value}


def without_reports(recipe: Recipe) -> Recipe:
    """The recipe without a report or samples unless it asks: they can outlast a short run."""
    off = {"report": False, "samples": 0}
    asked = recipe.logging.model_fields_set
    return recipe.with_overrides({f"logging.{key}": off[key] for key in off.keys() - asked})


def carried(recipe: Recipe) -> tuple[int, int]:
    """The steps and the tokens that a run counts, and that `model.from` has trained for it."""
    model = recipe.model
    path = find_model(model.from_).checkpoint if model.from_ and model.carry.step else None
    if path is None:
        return 0, 0
    earlier = open_checkpoint(path)
    return earlier.step, earlier.manifest.state.tokens


def stored_gib(recipe: Recipe) -> tuple[float, float]:
    """The size of one checkpoint, and that of `model/`."""
    recipe = resolve_offline(recipe)
    return checkpoint_bytes(recipe) / GIB, 4 * recipe.model.shape().parameters / GIB


def trial_job(
    folder: CampaignFolder, trial: Trial, options: SlurmOptions, code: Path | None = None
) -> Job:
    arguments = ("campaign", "work", str(folder.path.resolve()), trial.name, *frozen_plugin_flags())
    run = folder.run(trial.name).path.resolve()
    gib = training_gib(resolve_offline(trial.recipe), options)
    return Job(folder.slurm_job(trial.name), arguments, options, code=code, run=run, memory_gib=gib)
