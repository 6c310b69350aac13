import shutil
import sys
import time

import pytest

from support.evals import hellaswag_rows, write_rows
from support.tiny import tiny_recipe, write_corpus
from treadle.errors import InputError
from treadle.evals import evaluate
from treadle.run_folder import RunFolder
from treadle.training.hooks.base import Hook
from treadle.training.run import launch_run, train


@pytest.fixture
def run(tmp_path):
    return RunFolder(tmp_path / "run")


@pytest.fixture
def recipe(tmp_path):
    held_out = write_corpus(tmp_path / "held.jsonl", documents=5, seed=1)
    swag = write_rows(tmp_path / "swag.jsonl", hellaswag_rows(3))
    return tiny_recipe(
        tmp_path,
        {
            "data.validation": str(held_out),
            "data.document_masking": True,
            "eval": {"every": 5, "tasks": [f"loss={held_out}", f"hellaswag={swag}"]},
            "checkpoint.keep": 1,
            "logging.every": 4,
        },
    )


def scored(run):
    records = run.read_metrics()
    steps = [record["step"] for record in records]
    assert steps == sorted(set(steps))
    assert all("loss" in record for record in records)
    return {r["step"]: r for r in records if "eval/hellaswag/acc" in r}


def files(run):
    return {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}


def test_inline_scores_land_on_their_own_steps_and_equal_the_validation_loss(recipe, run, cli):
    result = train(recipe, run.path)
    assert list(scored(run)) == [5, 10, 12]
    for record in scored(run).values():
        assert record["eval/loss/loss"] == pytest.approx(record["val_loss"], abs=1e-5)
    assert run.checkpoint_steps()[-1] == 12
    assert 5 not in run.checkpoint_steps()
    task = f"loss={recipe.eval.tasks[0].path}"
    scores = cli("eval", run.path, "--task", task, "--precision=fp32", "--json").json["loss"]
    assert scores["loss"] == pytest.approx(result.val_loss, abs=1e-5)
    assert scores["bits_per_byte"] == pytest.approx(result.val_bits_per_byte, abs=1e-5)


def test_benchmarks_have_their_own_interval_and_leave_the_weights_alone(recipe, run, tmp_path):
    plain = RunFolder(tmp_path / "plain")
    train(recipe.with_overrides({"eval.tasks": []}), plain.path)
    train(recipe.with_overrides(["eval.tasks_every=7"]), run.path)
    assert list(scored(run)) == [7, 12]
    weights = [(folder.model / "model.safetensors").read_bytes() for folder in (plain, run)]
    assert weights[0] == weights[1]


def test_a_failed_evaluation_keeps_its_checkpoint_and_is_retried_on_resume(
    recipe, run, monkeypatch, capsys
):
    with monkeypatch.context() as patch:
        patch.setattr(evaluate, "evaluate", lambda *_, **__: 1 / 0)
        assert train(recipe, run.path, stop_at=11).status == "stopped"
    assert "an evaluation failed (division by zero)" in capsys.readouterr().err
    assert {5, 10} <= set(run.checkpoint_steps())
    assert train(recipe, run.path).status == "finished"
    assert list(scored(run)) == [5, 10, 12]


def test_separate_jobs_write_only_scores_which_join_during_and_after_the_run(recipe, run, cli):
    jobs = []

    class JobEndsAtStepSeven(Hook):
        def on_step(self, report):
            if report.step == 7:
                assert cli(*jobs.pop()).code == 0

    recipe = recipe.with_overrides(["eval.separate=true", "logging.report=true"])
    launch_run(
        recipe, run.path, hooks=[JobEndsAtStepSeven()], spawn=lambda job, _: jobs.append(job)
    )
    assert list(scored(run)) == [5]
    assert {10, 12} <= set(run.checkpoint_steps())
    before, report = files(run), run.report.read_text()
    for job in jobs:
        assert cli(*job).code == 0
    assert {path for path, content in files(run).items() if before.get(path) != content} == {
        run.scores(10),
        run.scores(12),
    }
    assert train(recipe, run.path).status == "finished"
    assert list(scored(run)) == [5, 10, 12]
    assert run.report.read_text() != report
    again = cli("eval", run.path, "--record=5", "--json")
    assert ("already scored" in again.err, again.json["hellaswag"]["count"]) == (True, 3)


def test_a_finished_run_says_that_it_scores_no_new_task(recipe, run, capsys):
    plain = recipe.with_overrides({"eval.tasks": []})
    train(plain, run.path)
    train(plain, run.path)
    assert "scores nothing more" not in capsys.readouterr().err
    train(recipe, run.path)
    assert f"treadle eval {run.path} --task" in capsys.readouterr().err


def test_a_resumed_run_asks_again_for_what_was_never_scored(recipe, run):
    recipe, names = recipe.with_overrides(["eval.separate=true"]), []
    launch_run(recipe, run.path, stop_at=6, spawn=lambda _, name: names.append(name))
    launch_run(recipe, run.path, spawn=lambda _, name: names.append(name))
    assert names == [f"eval-step-{step}" for step in (5, 5, 10, 12)]


def test_a_local_process_scores_after_training_has_returned(recipe, run):
    recipe = recipe.with_overrides(["eval.separate=true", "eval.tasks_every=12"])
    assert train(recipe, run.path).status == "finished"
    deadline = time.monotonic() + 300
    while not run.scores(12).exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    train(recipe, run.path)
    assert scored(run)[12]["eval/hellaswag/count"] == 3


def test_a_local_process_that_dies_only_warns(recipe, run, monkeypatch, capsys):
    class SlowSteps(Hook):
        def on_step(self, report):
            time.sleep(0.1 * (report.step > 5))

    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    result = train(recipe.with_overrides(["eval.separate=true"]), run.path, hooks=[SlowSteps()])
    assert result.status == "finished"
    assert f"treadle eval {run.path} --record=5" in capsys.readouterr().err
    assert {5, 10, 12} <= set(run.checkpoint_steps())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"eval.tasks": ["nq=absent.jsonl"]}, "absent.jsonl"),
        ({"eval.tasks": [], "eval.separate": True}, "at least one of eval.tasks"),
    ],
)
def test_a_bad_task_is_refused_before_the_first_step(recipe, run, overrides, message):
    with pytest.raises(InputError, match=message):
        train(recipe.with_overrides(overrides), run.path)
    assert run.read_metrics() == []
