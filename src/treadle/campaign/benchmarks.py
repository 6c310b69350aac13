"""Whether runs were scored on the same benchmark. No run's identity covers `eval.tasks`."""

from treadle.campaign.grid.metric import Metric
from treadle.campaign.trials.folder import CampaignFolder, read_record
from treadle.data.inputs import expand_paths
from treadle.errors import InputError
from treadle.evals.tasks import task_labels
from treadle.files import file_sha256, json_sha256
from treadle.recipe.schema import Recipe
from treadle.sections.marks import deciding_keys


def benchmark_fingerprints(recipe: Recipe) -> dict[str, str]:
    """A hash of each task's options and of its files, wherever they lie, by label."""
    fingerprints = {}
    for label, task in zip(task_labels(recipe.eval.tasks), recipe.eval.tasks, strict=True):
        options = task.model_dump(include=set(deciding_keys(task)) - {"path", "label"})
        files = expand_paths([task.path]) if task.path else []
        fingerprints[label] = json_sha256([options, list(map(file_sha256, files))])
    return fingerprints


def require_same_benchmark(
    folder: CampaignFolder, name: str, metric: Metric, fingerprints: dict[str, str]
) -> None:
    """Refuse to rank the finished run `name` by a task that it was not scored on."""
    if (label := metric.label_among(fingerprints)) is None:
        return
    request = read_record(folder.request(name)) if folder.request(name).exists() else {}
    if label not in task_labels(Recipe.load(folder.run(name).recipe).eval.tasks):
        raise InputError(
            f"metric: {name} was trained without {label} among its eval.tasks, so it has no "
            f"{metric.name}. Rank by another metric, or choose another folder."
        )
    if request.get("benchmarks", fingerprints).get(label) != fingerprints[label]:
        raise InputError(
            f"The task {label} has other files or options than when {name} was scored, so new "
            f"scores would not compare with those in {folder.path}. Restore it, or choose "
            "another folder."
        )
