"""The files of a run."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from treadle.errors import InputError
from treadle.files import read_manifest, to_json, write_json, write_text
from treadle.locks import LOCK_NAME
from treadle.ownership import is_manifest, is_unchanged, require_free, write_output

RESULT_FORMAT = 1
CAMPAIGN_MANIFEST = "campaign.json"
_RECIPE_HEADER = "# Written by treadle, with every default resolved."
_NUMBERED = ("evals/step-*", "probe/step-*", "profile/step-*", "rollouts/step-*", "earlier/steps-*")
_OWN_NAMES = re.compile(
    r"recipe\.yaml|(metrics|held_out)\.jsonl|(result|samples)\.json|answers\.csv|report\.html|model"
    r"|tokenizer|checkpoints|evals|probe|profile|rollouts|earlier|tensorboard|wandb|kept-\d+"
)
Status = Literal["finished", "stopped", "diverged", "failed"]


@dataclass(frozen=True)
class Result:
    """How a run ended: the content of `result.json`."""

    status: Status
    steps: int
    """Updates made."""
    tokens: int
    val_loss: float | None = None
    """Of the final model, over all the validation data."""
    val_bits_per_byte: float | None = None
    val_losses: dict[str, float] = field(default_factory=dict)
    """By validation source."""
    val_metrics: dict[str, float] = field(default_factory=dict)
    """What else was measured on all of it, such as DPO's `val_accuracy`."""
    initial_val_loss: float | None = None
    """Of `model.from` before any update, on the rows of the periodic validation."""
    initial_val_metrics: dict[str, float] = field(default_factory=dict)
    test_loss: float | None = None
    model_step: int | None = None
    """The step whose weights `model/` holds."""
    reason: str | None = None
    """Why the run did not finish."""
    train_seconds: float = 0.0
    """Time spent in steps, over all attempts."""
    identity: dict[str, str] = field(default_factory=dict)
    """Hashes of the `recipe` and the `data`."""
    versions: dict[str, str] = field(default_factory=dict)
    hardware: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def is_trial(self) -> bool:
        """Whether it is a run of a campaign or search."""
        return (self.path.parent.parent / CAMPAIGN_MANIFEST).is_file()

    @property
    def recipe(self) -> Path:
        return self.path / "recipe.yaml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def result(self) -> Path:
        return self.path / "result.json"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def tokenizer(self) -> Path:
        return self.path / "tokenizer"

    @property
    def samples(self) -> Path:
        return self.path / "samples.json"

    @property
    def answers(self) -> Path:
        return self.path / "answers.csv"

    @property
    def held_out(self) -> Path:
        return self.path / "held_out.jsonl"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def backed_off(self) -> Path:
        """The smaller micro-batch that an attempt which ran out of memory left for the next."""
        return self.checkpoints / "backed-off.json"

    @property
    def final_outputs(self) -> list[Path]:
        """What a run writes as it finishes, besides `result.json`."""
        return [self.report, self.samples, self.answers, self.held_out, self.model]

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step}"

    def rollouts(self, step: int) -> Path:
        return self.path / "rollouts" / f"step-{step}.jsonl"

    def scores(self, step: int) -> Path:
        return self.path / "evals" / f"step-{step}.json"

    def checkpoint_steps(self) -> list[int]:
        """The steps that have a complete checkpoint, oldest first."""
        names = (re.fullmatch(r"step-(\d+)", path.name) for path in self.checkpoints.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def save_recipe(self, text: str) -> None:
        write_output(self.recipe, f"{_RECIPE_HEADER}\n{text}")

    def has_saved_recipe(self) -> bool:
        """Whether `recipe.yaml` is a resolved one. It may be a copy from another folder."""
        header = _RECIPE_HEADER.encode()
        return self.recipe.is_file() and self.recipe.read_bytes().startswith(header)

    def holds_run(self) -> bool:
        """Whether treadle has trained here."""
        steps = self.checkpoint_steps()
        if any((self.checkpoint(step) / "recipe.yaml").is_file() for step in steps):
            return True
        if is_unchanged(self.recipe) and self.has_saved_recipe():
            return True
        # A run whose recipe was edited, or has no record, is known by its other files.
        if not (self.has_saved_recipe() and self.metrics.is_file()):
            return False
        if is_manifest(self.result, RESULT_FORMAT, "status"):
            return True
        was_killed = (self.path / LOCK_NAME).exists() and not self.result.exists()
        return was_killed and not any(path.exists() for path in self.final_outputs)

    def owns(self, name: str) -> bool:
        """Whether this is a run, and `name` one of the files and folders that a run writes."""
        return bool(_OWN_NAMES.fullmatch(name)) and self.recipe.is_file() and self.holds_run()

    def require_usable(self) -> None:
        """Refuse a folder that holds no run, but files under a run's names."""
        if not self.holds_run():
            paths = (*self.final_outputs, self.tokenizer, self.metrics, self.checkpoints)
            require_free(self.path, [*(path.name for path in paths), *_NUMBERED], "a treadle run")

    def read_result(self) -> Result | None:
        """None while a process trains here, or if the last one was killed."""
        if not self.result.exists():
            return None
        stored = read_manifest(self.result, RESULT_FORMAT)
        if missing := [key for key in ("status", "steps", "tokens") if key not in stored]:
            raise InputError(f"{self.result} has no {missing[0]}. Delete it, and train again.")
        return Result(**{f.name: stored[f.name] for f in fields(Result) if f.name in stored})

    def write_result(self, result: Result) -> None:
        write_json(self.result, {"format_version": RESULT_FORMAT, **asdict(result)})

    def read_metrics(self) -> list[dict[str, Any]]:
        """The lines of `metrics.jsonl`, less any that a crash cut short."""
        if not self.metrics.exists():
            return []
        records = []
        for line in self.metrics.read_bytes().splitlines():
            with suppress(ValueError):
                records.append(json.loads(line))
        return [record for record in records if isinstance(record, dict) and "step" in record]

    def write_metrics(self, records: Iterable[dict[str, Any]]) -> None:
        write_text(self.metrics, "".join(to_json(record) + "\n" for record in records))
