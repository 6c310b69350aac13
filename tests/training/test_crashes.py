import json
import os
import resource
import signal
import sys
import threading

import pytest
import torch

import treadle
from support import faults, forks
from support.runs import assert_identical, metrics, tensors
from support.tiny import tiny_recipe
from treadle.errors import CheckpointError, FolderBusyError, InputError
from treadle.locks import LOCK_NAME, folder_lock
from treadle.run_folder import RunFolder


class At(treadle.Hook):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, report):
        if report.step == self.step:
            self.action()


@pytest.mark.parametrize("trials", [12, pytest.param(10_000, marks=pytest.mark.acceptance)])
@pytest.mark.parametrize("fault", ["kill", "full"])
def test_a_fault_at_any_write_loses_nothing(tmp_path, fault, trials):
    """Seen in other trainers: a kill during a save leaves no sound checkpoint; a full disk
    leaves a run that cannot start again.
    """
    recipe = tiny_recipe(tmp_path, {"train.steps": 6, "checkpoint": {"every": 2, "keep": 1}})
    (tmp_path / "recipe.yaml").write_text(recipe.to_yaml())
    command = [sys.executable, "-P", faults.__file__, tmp_path, fault, str(trials)]
    outcomes = json.loads(forks.check_output(command))
    statuses = [outcome["status"] for outcome in outcomes]
    assert statuses.count(-signal.SIGKILL if fault == "kill" else 1) >= len(outcomes) - 2
    newest = [max(outcome["saved"], default=0) for outcome in outcomes]
    assert newest[-1] == 6
    assert (
        0 not in newest[newest.index(next(filter(None, newest))) + 1 :]
    )  # Once saved, always one.
    for outcome in outcomes:
        run = tmp_path / outcome["run"]
        assert outcome["resumed"] == 0, outcome
        assert_identical(run, tmp_path / "whole")
        for key in ("step", "loss", "val_loss"):
            assert metrics(run, key) == metrics(tmp_path / "whole", key), outcome


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2"])
def test_a_signal_saves_and_stops(tmp_path, name):
    """Seen in other trainers: a signal to the launcher ends the job unsaved."""
    number, recipe = signal.Signals[name], tiny_recipe(tmp_path)
    handler = signal.getsignal(number)
    result = treadle.train(
        recipe, tmp_path / "run", hooks=[At(3, lambda: signal.raise_signal(number))]
    )
    assert (result.status, result.steps, result.reason) == ("stopped", 4, name)
    assert RunFolder(tmp_path / "run").checkpoint_steps() == [4]
    assert signal.getsignal(number) is handler


def test_a_time_limit_saves_and_exits_75(tmp_path, cli):
    (tmp_path / "r.yaml").write_text(tiny_recipe(tmp_path).to_yaml())
    outcome = cli(
        "train", tmp_path / "r.yaml", "train.time_limit=0.001s", "--out", tmp_path / "run"
    )
    assert outcome.code == 75
    assert RunFolder(tmp_path / "run").checkpoint_steps() == [1]
    assert cli("train", tmp_path / "r.yaml", "--out", tmp_path / "run").code == 0


@pytest.mark.parametrize("victim", ["rank-00000.safetensors", "manifest.json", "recipe.yaml"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_used(tmp_path, victim, capsys):
    """Seen in other trainers: damaged tensors are loaded without a word."""
    recipe = tiny_recipe(tmp_path, {"checkpoint.every": 3})
    treadle.train(recipe, tmp_path / "whole")
    treadle.train(recipe, tmp_path / "run", stop_at=6)
    file = tmp_path / "run/checkpoints/step-6" / victim
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    capsys.readouterr()
    treadle.train(recipe, tmp_path / "run")
    message = capsys.readouterr().err
    assert "step-6 is damaged" in message
    assert "step 3 is used" in message
    assert_identical(tmp_path / "run", tmp_path / "whole")


def test_a_run_never_falls_back_to_random_weights(tmp_path, cli):
    """Seen in other trainers: a checkpoint that is not there is replaced by random weights."""
    recipe = tiny_recipe(tmp_path)
    treadle.train(recipe, tmp_path / "run", stop_at=2)
    with pytest.raises(InputError, match="step-5"):
        treadle.train(
            recipe.with_overrides([f"model.from={tmp_path}/run/checkpoints/step-5"]), tmp_path / "b"
        )
    absent = f"--continue-from={tmp_path}/run/checkpoints/step-5"
    refused = cli("train", tmp_path / "run/recipe.yaml", absent, "--out", tmp_path / "b")
    assert (refused.code, "step-5" in refused.err) == (2, True)
    assert not (tmp_path / "b").exists()
    (tmp_path / "run/checkpoints/step-2/rank-00000.safetensors").unlink()
    with pytest.raises(CheckpointError, match="no earlier one"):
        treadle.train(recipe, tmp_path / "run")


def test_a_newer_format_is_refused_by_name(tmp_path):
    recipe = tiny_recipe(tmp_path)
    treadle.train(recipe, tmp_path / "run", stop_at=2)
    manifest = tmp_path / "run/checkpoints/step-2/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="format_version 99"):
        treadle.train(recipe, tmp_path / "run")


@pytest.mark.skipif(not hasattr(os, "posix_fallocate"), reason="needs posix_fallocate")
def test_a_run_that_cannot_save_takes_no_step(tmp_path):
    """Seen in other trainers: a full disk leaves a run that cannot start again."""
    recipe, steps = tiny_recipe(tmp_path), []
    treadle.train(recipe, tmp_path / "to fill the cache", stop_at=1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(CheckpointError, match="cannot be written"):
            treadle.train(recipe, tmp_path / "run", hooks=[At(1, lambda: steps.append(1))])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert steps == []
    assert RunFolder(tmp_path / "run").read_result().status == "failed"


def test_a_second_process_is_refused(tmp_path):
    recipe, errors = tiny_recipe(tmp_path), []

    def intrude():
        with pytest.raises(FolderBusyError, match=str(os.getpid())) as caught:
            treadle.train(recipe, tmp_path / "run")
        errors.append(caught.value)

    assert treadle.train(recipe, tmp_path / "run", hooks=[At(2, intrude)]).status == "finished"
    assert len(errors) == 1


def test_a_lock_of_another_host_holds_until_it_falls_silent(tmp_path):
    """As on a file system whose kernel locks do not reach other hosts."""
    lock, stop = tmp_path / LOCK_NAME, threading.Event()
    lock.write_text("elsewhere 1")

    def beat():
        while not stop.wait(0.05):
            lock.touch()

    beating = threading.Thread(target=beat)
    beating.start()
    with pytest.raises(FolderBusyError, match="elsewhere"), folder_lock(tmp_path):
        pass
    stop.set()
    beating.join()
    os.utime(lock, (0, 0))
    with folder_lock(tmp_path):
        assert str(os.getpid()) in lock.read_text()


def poison(monkeypatch, steps):
    """Make one gradient infinite on these calls of the optimizer."""
    from treadle.training.worker import Worker

    update = Worker.update

    def poisoned(worker, controls, losses):
        if controls.step in steps:
            worker.parts[1].grad[0, 0] = torch.inf
        return update(worker, controls, losses)

    monkeypatch.setattr(Worker, "update", poisoned)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_bad_step_changes_nothing(tmp_path, monkeypatch, optimizer):
    poison(monkeypatch, {4})
    recipe = tiny_recipe(tmp_path, {"checkpoint.keep_at": [3, 4], "optimizer.name": optimizer})
    assert treadle.train(recipe, tmp_path / "run").status == "finished"
    before, after = tensors(tmp_path / "run", 3), tensors(tmp_path / "run", 4)
    assert all(torch.equal(before[key], after[key]) for key in before)
    assert metrics(tmp_path / "run", "grad_norm")[3] is None
    assert metrics(tmp_path / "run", "skipped_steps")[-1] == 1


def test_bad_steps_in_a_row_end_the_run_also_across_a_resume(tmp_path, monkeypatch):
    poison(monkeypatch, range(4, 100))
    recipe = tiny_recipe(tmp_path, {"train.max_bad_steps": 3})
    treadle.train(recipe, tmp_path / "run", stop_at=5)
    result = treadle.train(recipe, tmp_path / "run")
    assert (result.status, result.steps) == ("diverged", 6)
    assert not (tmp_path / "run/model").exists()
    assert treadle.train(recipe, tmp_path / "run") == result


@pytest.mark.parametrize("lr", [1e12, 1e30])
def test_an_absurd_rate_diverges_and_saves_only_finite_values(tmp_path, lr):
    recipe = tiny_recipe(tmp_path, {"optimizer.lr": lr, "checkpoint": {"every": 1, "keep": 99}})
    assert treadle.train(recipe, tmp_path / "run").status == "diverged"
    steps = RunFolder(tmp_path / "run").checkpoint_steps()
    assert steps
    for step in steps:
        assert all(values.isfinite().all() for values in tensors(tmp_path / "run", step).values())


def test_running_out_of_memory_says_what_to_change(tmp_path):
    def exhaust():
        raise torch.OutOfMemoryError

    with pytest.raises(treadle.TreadleError, match=r"micro_batch_size.*lora"):
        treadle.train(tiny_recipe(tmp_path), tmp_path / "run", hooks=[At(1, exhaust)])
    assert RunFolder(tmp_path / "run").read_result().status == "failed"
