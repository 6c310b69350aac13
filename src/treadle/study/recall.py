"""Scoring a model on the quiz and on general text. Scores are kept, and never computed twice."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from statistics import NormalDist
from typing import Any

from treadle.evals.examples import Example, Question
from treadle.evals.metrics import ratio
from treadle.evals.tasks import LOSS, ExampleTask, LossTask, protocol_of
from treadle.files import file_sha256, json_sha256, read_manifest, write_json
from treadle.formats.find import StoredModel
from treadle.recipe.data import SourceSpec
from treadle.recipe.housekeeping import Task
from treadle.study.folder import FORMAT, StudyFolder
from treadle.study.quiz import question_text

_ANSWER_TOKENS = 48
_GENERAL_ROWS, _GENERAL_SEQ_LEN = 32, 256
_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Exam:
    """One model's outcome, with a row for each question."""

    answers: list[dict[str, Any]]
    answer_nll: list[float]
    general_loss: float | None

    @property
    def recalled(self) -> list[int]:
        return [row["contains"] if "contains" in row else row["acc_norm"] for row in self.answers]

    def summary(self, before: "Exam | None" = None) -> dict[str, Any]:
        """With `before`, also the change in recall and its error, paired by question."""
        right, ones = self.recalled, [1] * len(self.answers)
        exact = [row.get("exact_match", r) for row, r in zip(self.answers, right, strict=True)]
        result = {
            "recall": sum(right) / len(right) if right else None,
            "recall_interval": wilson(sum(right), len(right)) if right else None,
            "exact_match": sum(exact) / len(exact) if exact else None,
            **ratio("answer_nll", self.answer_nll, ones),
            "general_loss": self.general_loss,
        }
        if before:
            changes = [now - then for now, then in zip(right, before.recalled, strict=True)]
            result |= ratio("gain", changes, ones)
        return result


def wilson(right: int, count: int) -> tuple[float, float]:
    """A share's 95% interval. Unlike a standard error, it does not vanish at none or all."""
    middle = right + _Z**2 / 2
    spread = _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4)
    return max(0, (middle - spread) / (count + _Z**2)), min(1, (middle + spread) / (count + _Z**2))


def examine(
    model: StoredModel, quiz: Sequence[Example], folder: StudyFolder, name: str, *, general: bool
) -> Exam:
    text = file_sha256(folder.general) if general else None
    identity = json_sha256([model.fingerprint(), [asdict(one) for one in quiz], text])
    path = folder.scores(f"{name}-{identity[:8]}")
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        exam = _examine(model, quiz, str(folder.general) if general else None, name)
        write_json(path, {"format_version": FORMAT, **asdict(exam)})
    stored = read_manifest(path, FORMAT)
    return Exam(stored["answers"], stored["answer_nll"], stored["general_loss"])


def _examine(model: StoredModel, quiz: Sequence[Example], general: str | None, name: str) -> Exam:
    from treadle.devices.torch_settings import default_settings
    from treadle.evals.example_scores import score_examples
    from treadle.evals.held_out import score_loss
    from treadle.evals.scorer import Scorer
    from treadle.inference.loading import load

    answers, nlls, loss = [], [], None
    with default_settings():
        scorer = Scorer(load(model.name, revision=model.revision))
        scorer.batcher.activity = name
        scorer.training_data = None  # Every model reads the general text in the same rows.
        options = Task(name="quiz", label=None, path="quiz")
        if quiz and (protocol := protocol_of(options)):
            task = ExampleTask(options, replace(protocol, max_tokens=_ANSWER_TOKENS), quiz, 0, None)
            answers = score_examples(scorer, task).examples
            for row, one in zip(answers, quiz, strict=True):
                row |= {"question": question_text(one), "right": one.answer}
            if isinstance(quiz[0], Question):
                unjudged = replace(task, protocol=replace(protocol, judge=None))
                nlls = [row["nll"] for row in score_examples(scorer, unjudged).examples]
            else:
                nlls = [-row["log_probabilities"][row["gold"]] for row in answers]
        if general:
            length = min(_GENERAL_SEQ_LEN, model.context)
            rows = Task(
                name=LOSS, label=None, limit=_GENERAL_ROWS, seq_len=length, document_masking=True
            )
            loss = score_loss(scorer, LossTask(rows, SourceSpec(path=general))).summary["loss"]
    return Exam(answers, nlls, loss)
