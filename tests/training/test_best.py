"""Validation losses are compared, and drawn as a curve, only on one set of rows."""

import shutil

import pytest

import treadle
from support.runs import assert_identical, metrics, train_on_ranks
from support.tiny import tiny_recipe
from treadle.reports.curves import Curves
from treadle.reports.run_data import read_runs
from treadle.run_folder import RunFolder

BEST = {"train.final_model": "best", "eval.every": 2, "optimizer.lr": 0.02}


def loss_on_all_rows(tmp_path, recipe, checkpoint):
    """By way of another run, whose one update has no effect."""
    changes = {"model": {"from": str(checkpoint)}, "optimizer.lr": 0, "train.steps": 1}
    return treadle.train(recipe.with_overrides(changes), tmp_path / "measured").val_loss


def test_the_best_is_measured_again_when_a_source_is_added(tmp_path):
    (tmp_path / "hard.txt").write_text("".join(f"{n * 7919 % 65521:X}" for n in range(3000)))
    recipe = tiny_recipe(tmp_path, BEST | {"train.steps": 20, "data.sources.text.weight": 1})
    treadle.train(recipe, tmp_path / "run", stop_at=10)
    hard = {"path": str(tmp_path / "hard.txt"), "weight": 1}
    result = treadle.train(recipe.with_overrides({"data.sources.hard": hard}), tmp_path / "run")
    losses = metrics(tmp_path / "run", "val_loss")
    assert min(losses[:5]) < min(losses[5:]) == result.val_loss
    assert result.model_step > 10
    assert metrics(tmp_path / "run", "val_set") == [2] * 5
    (run,) = read_runs([tmp_path / "run"])
    lines = Curves([run])._series(run, "val_loss", "", "joined", 0)
    assert [line.y for line in lines] == [losses[:5], losses[5:]]


@pytest.fixture
def overfitting(tmp_path):
    """The text to validate on is unlike the corpus, so that its loss rises again."""
    text = "Zebras quickly vex jumpy wolves, 1234567890! " * 9
    (tmp_path / "other.txt").write_text("the cat sat on a mat. " * 2 + text)
    validation = {"data.validation": str(tmp_path / "other.txt"), "train.steps": 20}
    return tiny_recipe(tmp_path, BEST | validation)


def test_the_best_is_measured_again_when_the_rows_change(tmp_path, overfitting):
    treadle.train(overfitting.with_overrides(["eval.max_rows=1"]), tmp_path / "run", stop_at=2)
    on_one_row = metrics(tmp_path / "run", "val_loss")
    result = treadle.train(overfitting, tmp_path / "run")
    whole = treadle.train(overfitting, tmp_path / "whole")
    assert min(on_one_row) < whole.val_loss
    assert (result.model_step, result.val_loss) == (whole.model_step, whole.val_loss)
    assert_identical(tmp_path / "run", tmp_path / "whole")


def test_a_branch_takes_the_best_step_along(tmp_path, overfitting):
    whole = treadle.train(overfitting, tmp_path / "whole")
    assert whole.model_step < 14
    treadle.train(overfitting, tmp_path / "run", stop_at=15)
    treadle.train(overfitting, tmp_path / "branch", stop_at=16, continue_from=tmp_path / "run")
    shutil.rmtree(tmp_path / "run")
    assert treadle.train(overfitting, tmp_path / "branch").model_step == whole.model_step
    assert_identical(tmp_path / "branch", tmp_path / "whole")


def test_the_best_step_before_the_decay_is_kept_for_an_extension(tmp_path):
    recipe = tiny_recipe(tmp_path, BEST | {"checkpoint.keep": 1})
    assert treadle.train(recipe, tmp_path / "run").model_step == 12
    assert RunFolder(tmp_path / "run").checkpoint_steps() == [8, 9, 12]


def test_a_curve_ends_on_its_own_rows(tmp_path):
    recipe = tiny_recipe(tmp_path, ["eval.every=4", "eval.max_rows=2", "schedule.name=constant"])
    result = treadle.train(recipe, tmp_path / "run")
    treadle.train(recipe.with_overrides(["train.steps=16"]), tmp_path / "longer")
    assert metrics(tmp_path / "run", "val_loss") == metrics(tmp_path / "longer", "val_loss")[:3]
    in_full = loss_on_all_rows(tmp_path, recipe, tmp_path / "run/checkpoints/step-12")
    assert metrics(tmp_path / "run", "full_val_loss") == [result.val_loss] == [in_full]
    assert metrics(tmp_path / "run", "val_loss")[-1] != result.val_loss


@pytest.mark.parametrize("change", ["eval.every=4", "eval.max_rows=2"])
def test_how_the_best_is_chosen_is_part_of_a_finished_run(tmp_path, change):
    recipe = tiny_recipe(tmp_path, BEST)
    treadle.train(recipe, tmp_path / "run")
    with pytest.raises(treadle.InputError, match=change.partition("=")[0]):
        treadle.train(recipe.with_overrides([change]), tmp_path / "run")
    last = recipe.with_overrides(["train.final_model=last"])
    assert last.with_overrides([change]).identity() == last.identity()


def test_sharded_ranks_measure_the_best_again_and_take_it_along(tmp_path, overfitting):
    whole = treadle.train(overfitting, tmp_path / "whole")
    treadle.train(overfitting.with_overrides(["eval.max_rows=1"]), tmp_path / "run", stop_at=2)
    sharded = overfitting.with_overrides(["parallel.shard=2"])
    train_on_ranks(2, [(sharded, tmp_path / "branch", None, tmp_path / "run")])
    result = RunFolder(tmp_path / "branch").read_result()
    assert result.model_step == whole.model_step
    assert result.val_loss == pytest.approx(whole.val_loss, abs=1e-4)
