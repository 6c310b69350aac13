"""Real drivers, workers and Slurm jobs, killed and cancelled on the way."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from support.campaigns import tiny_campaign
from support.slurm import wait_until
from treadle.campaign.status import campaign_status
from treadle.campaign.trials.attempts import History, saved_step
from treadle.campaign.trials.folder import CampaignFolder
from treadle.launch.slurm.client import call
from treadle.locks import LOCK_NAME, is_locked
from treadle.recipe.schema import Recipe
from treadle.training.run import train

pytestmark = pytest.mark.external

ENDLESS = {"horizons": {"steps": [10**7]}, "pilot": False}


@pytest.fixture(params=["local", "slurm"])
def cluster(request, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    return request.getfixturevalue("slurm_cluster") if request.param == "slurm" else None


def command(file, folder, cluster):
    flags = ["--slurm"] if cluster else []
    return ["campaign", "run", str(file), "--out", str(folder.path), *flags]


@contextmanager
def driver(arguments):
    process = subprocess.Popen([sys.executable, "-m", "treadle", *arguments])
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def under_way(folder):
    """The runs that train and have a checkpoint."""
    names = sorted(set(folder.requested()) - set(folder.receipted()))
    return [n for n in names if saved_step(folder, n) and is_locked(folder.run(n).path)]


def trainer_of(folder, name):
    return psutil.Process(int((folder.run(name).path / LOCK_NAME).read_text().split()[1]))


def test_a_campaign_survives_the_death_of_its_driver_and_of_a_job(cli, tmp_path, cluster):
    file = tiny_campaign(
        tmp_path,
        {"checkpoint.every": 20, "train.micro_batch_size": 2},
        grid={"gossip": [None, {"workers": 2}]},
        horizons={"steps": [150, 200]},
        jobs=2,
    )
    folder = CampaignFolder(tmp_path / "it's a campaign")

    with driver(command(file, folder, cluster)):
        [pilot] = wait_until(lambda: under_way(folder), "the pilot")
        orphan = trainer_of(folder, pilot)
        orphan.suspend()  # So that the next driver finds it at work.
        assert folder.requested() == [pilot]
    with driver(command(file, folder, cluster)):
        try:
            wait_until(lambda: is_locked(folder.path), "the second driver")
            assert campaign_status(folder).runs[pilot].state == "running"
        finally:
            orphan.resume()
        victim, *_ = wait_until(lambda: [n for n in under_way(folder) if n != pilot], "a run")
        trainer = trainer_of(folder, victim)
        trainer.suspend()
        if cluster:  # Otherwise the job would requeue itself, and the driver notice nothing.
            call("scancel", History.load(folder, victim).attempts[0].id)
        trainer.kill()
    status = cli(*command(file, folder, cluster), "--json").json

    assert status["states"]["finished"] == status["runs"] == 4
    assert status["tokens"] == 2 * (150 + 200 - 120) * 4 * 32
    attempts = {name: History.load(folder, name).attempts for name in folder.receipted()}
    assert len(attempts[pilot]) == 1
    assert attempts[victim][0].ending in ("lost", "stopped")
    assert attempts[victim][1].first_step >= 20
    if cluster:  # Slurm makes a log for each job.
        assert len(list(folder.path.glob("jobs/*/slurm/*.log"))) == 5
    assert cli("campaign", "audit", folder.path).code == 0
    run = folder.run(victim)
    assert train(Recipe.load(run.recipe), tmp_path / "calm").val_loss == run.read_result().val_loss


def test_cancel_stops_this_campaign_and_nothing_else(cli, tmp_path, cluster):
    file, folder = tiny_campaign(tmp_path, **ENDLESS), CampaignFolder(tmp_path / "out")
    stranger = cluster and call("sbatch", "--parsable", "--hold", "--wrap=true").strip()
    with driver(command(file, folder, cluster)) as process:
        try:
            wait_until(lambda: any(folder.path.glob("runs/*/metrics.jsonl")), "a step")
            [name] = folder.requested()
            assert campaign_status(folder).counts["running"] == 1
        finally:
            cancelled = cli("campaign", "cancel", folder.path, "--json").json["cancelled"]
        assert cancelled == [name]
        assert process.wait() == 75
    wait_until(lambda: campaign_status(folder).runs[name].state == "preempted", "the run to stop")
    assert saved_step(folder, name) == folder.run(name).read_result().steps > 0
    assert folder.requested() == [name]
    if cluster:
        assert cluster.job(stranger)["JobState"] == "PENDING"
        call("scancel", stranger)


def test_slurm_is_asked_once_a_cycle_and_never_gets_a_run_twice(
    cli, tmp_path, slurm_cluster, monkeypatch
):
    calls, spy = tmp_path / "calls", tmp_path / "bin/squeue"
    spy.parent.mkdir()
    spy.write_text(f'#!/bin/sh\necho >> "{calls}"\nexec {shutil.which("squeue")} "$@"\n')
    spy.chmod(0o755)
    file, folder = (
        tiny_campaign(tmp_path, seeds=list(range(10)), **ENDLESS),
        CampaignFolder(tmp_path / "o"),
    )
    arguments = [*command(file, folder, True), "--sbatch=--hold", "--jobs", "12"]
    earlier_jobs = set(slurm_cluster.job_ids())

    def submitted():
        histories = (History.load(folder, name) for name in folder.requested())
        return sum(bool(history.attempts and history.attempts[0].id) for history in histories)

    with monkeypatch.context() as patch:
        patch.setenv("PATH", f"{spy.parent}{os.pathsep}{os.environ['PATH']}")
        with driver(arguments):
            wait_until(lambda: submitted() == 12 and calls.exists(), "the first cycle")
        assert len(calls.read_text()) <= 3
        calls.unlink()
        status = cli("campaign", "status", folder.path, "--json").json
        assert {run["reason"] for run in status["by_run"].values()} == {"JobHeldUser", None}
        counts = status["states"]
        assert (counts["queued"], counts["waiting"], len(calls.read_text())) == (12, 8, 1)

        # As if the driver had died before it could note sbatch's answer.
        name = folder.requested()[0]
        history = History.load(folder, name)
        history.attempts[0].id, history.attempts[0].started = None, 0
        history.save(folder, name)
        with driver(arguments) as process:
            wait_until(lambda: len(calls.read_text()) >= 4, "some cycles")
            process.send_signal(signal.SIGTERM)
            assert process.wait() == 75
    assert len(set(slurm_cluster.job_ids()) - earlier_jobs) == 12
    assert len(cli("campaign", "cancel", folder.path, "--json").json["cancelled"]) == 12
