"""The walk-throughs of docs/post-training.md, at full size."""

import json
import shutil
from pathlib import Path

import pytest

from support.docs import pieces
from support.paths import reference
from support.questions import chat, write_jsonl
from treadle.run_folder import RunFolder

pytestmark = pytest.mark.acceptance


def run(cli, out):
    """The result of the page's command that trains into `out`."""
    [command] = (p for p in pieces("post-training") if p.kind == "command" and out in p.words)
    assert cli(*command.words).code == 0
    return RunFolder(Path(out)).read_result()


def test_dpo_raises_the_held_out_preference_accuracy(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = reference("data/evals/nq_open.jsonl").read_text().splitlines()
    rows = list(map(json.loads, lines))
    pairs = [
        {
            "chosen": chat(row["question"], row["answer"][0]),
            "rejected": chat(row["question"], other["answer"][0]),
        }
        for row, other in zip(rows, [*rows[1:], rows[0]], strict=True)
    ]
    write_jsonl(Path("pairs.jsonl"), pairs)
    result = run(cli, "runs/dpo")
    assert result.initial_val_metrics["val_accuracy"] == 0.5
    assert result.val_metrics["val_accuracy"] > 0.65  # Three standard errors.


def test_a_student_learns_more_from_the_teacher_than_from_the_text(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(reference("data/text/emma.txt"), "emma.txt")
    [recipe] = (p.text for p in pieces("post-training") if p.text.startswith("# student.yaml"))
    Path("student.yaml").write_text(recipe)
    assert run(cli, "runs/taught").val_loss < run(cli, "runs/alone").val_loss
