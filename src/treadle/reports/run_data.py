"""What a run's folder says about the run, read for a report."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.errors import InputError
from treadle.files import read_json
from treadle.recipe.overrides import flatten
from treadle.recipe.yaml_files import read_yaml
from treadle.reports.scores import metrics_with_scores
from treadle.run_folder import Result, RunFolder


@dataclass(frozen=True)
class RunData:
    name: str
    folder: RunFolder
    records: list[dict[str, Any]]
    result: Result | None
    settings: dict[str, Any]
    """The recipe, by dotted key."""
    samples: dict[str, Any]

    @property
    def status(self) -> str:
        return self.result.status if self.result else "unfinished"

    def having(self, key: str) -> list[dict[str, Any]]:
        return [record for record in self.records if record.get(key) is not None]

    def last(self, key: str) -> Any:
        """The result's value for `key`, else the newest in the metrics, else None."""
        if (final := getattr(self.result, key, None)) is not None:
            return final
        return next((r[key] for r in reversed(self.records) if r.get(key) is not None), None)

    def names_under(self, prefix: str) -> list[str]:
        """`["web", "code"]` for the prefix `share/`."""
        keys = dict.fromkeys(key for record in self.records for key in record)
        return [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]


def read_runs(paths: Sequence[Path]) -> list[RunData]:
    """Each run once, named by as much of its path as tells it from the others."""
    places = list(dict.fromkeys(path.resolve() for path in paths))
    if not places:
        raise InputError("Name at least one run folder.")
    parent = os.path.commonpath([place.parent for place in places])
    return [_read_run(str(place.relative_to(parent)), RunFolder(place)) for place in places]


def _with_full_loss_apart(record: dict[str, Any]) -> dict[str, Any]:
    """The first edition put the loss on all the rows at the end of the curve."""
    return {f"full_{key}" if key.startswith("val_") else key: v for key, v in record.items()}


def _read_run(name: str, folder: RunFolder) -> RunData:
    if not folder.recipe.is_file() and not folder.metrics.is_file():
        raise InputError(
            f"{folder.path} is not a run: it has no {folder.metrics.name}. "
            "Name the folder that was given to --out, once the run has started."
        )
    records, result = metrics_with_scores(folder), folder.read_result()
    settings = flatten(read_yaml(folder.recipe)) if folder.recipe.is_file() else {}
    if result and result.model_step == result.steps and settings and "defaults" not in settings:
        records = [_with_full_loss_apart(r) if r["step"] == result.steps else r for r in records]
    return RunData(
        name=name,
        folder=folder,
        records=records,
        result=result,
        settings=settings,
        samples=read_json(folder.samples) if folder.samples.is_file() else {},
    )
