"""The real commands on the real cluster."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from support.awkward import FOLDER
from support.plugins import ALL_THREE, EXAMPLES, plugin_flags
from support.slurm import wait_until
from support.tiny import write_corpus
from treadle.launch.slurm.client import call
from treadle.launch.slurm.options import SlurmOptions
from treadle.launch.slurm.submission import submit
from treadle.launch.slurm.training import training_job
from treadle.recipe.schema import Recipe
from treadle.run_folder import RunFolder

pytestmark = pytest.mark.external


def test_a_two_node_job_outlasts_a_signal_and_a_killed_rank(
    cli, slurm_cluster, reference, traps, tmp_path
):
    recipe = Path(shutil.copy(reference.recipe, tmp_path))
    run = RunFolder(tmp_path / FOLDER)
    at_step_6, at_step_15 = traps.hold(1, "step", 6), traps.hold(1, "step", 15)
    flags = ("--slurm", "--nodes", 2, "--gpus", 1, "--time", "1h", "--sbatch=--hold", "--json")
    command = ("train", recipe, "parallel.shard=2", "train.device=cpu", "--out", run.path, *flags)
    job = cli(*command).json
    assert cli(*command).json == job | {"is_new": False}
    recipe.write_text("an edit that must not reach the job")
    call("scontrol", "release", job["job_id"])

    at_step_6()
    assert slurm_cluster.job(job["job_id"])["NodeList"] == "left,right"
    call("scancel", "--batch", "--signal=USR1", job["job_id"])
    rank = at_step_15()
    wait_until(run.checkpoint(12).exists, "the save in the background")
    os.kill(rank, signal.SIGKILL)
    slurm_cluster.wait()

    log = Path(job["log"]).read_text()
    assert (
        slurm_cluster.job(job["job_id"]).items() >= {"Restarts": "2", "ExitCode": "0:0"}.items()
    ), log
    assert f"Continuing from {run.checkpoint(6)}" in log
    assert "task 1: Killed" in log
    assert f"Continuing from {run.checkpoint(12)}" in log
    reference.assert_matched_by(run.path)


def test_a_separate_evaluation_is_a_job_of_its_own(cli, slurm_cluster, reference, tmp_path):
    """Both jobs have the plug-ins as they were when the first was submitted."""
    run = RunFolder(tmp_path / FOLDER)
    copies = [Path(shutil.copy(file, tmp_path)) for file in EXAMPLES]
    text = write_corpus(tmp_path / "held out.jsonl", documents=10, seed=1)
    evals = (f"eval.tasks=['loss={text}']", "eval.tasks_every=20", "eval.separate=true")
    command = (
        "train",
        reference.recipe,
        *evals,
        *ALL_THREE,
        "--out",
        run.path,
        "--slurm",
        "--json",
    )
    before = slurm_cluster.job_ids()
    job = cli(*command, *plugin_flags(*copies)).json
    for copy in copies:
        copy.write_text("an edit that must not reach the jobs")
    slurm_cluster.wait()
    assert run.scores(20).exists(), Path(job["log"]).read_text()
    assert cli(*command, *plugin_flags(*EXAMPLES)).json["status"] == "finished"
    assert len(slurm_cluster.job_ids()) == len(before) + 2
    assert "loss/loss" in str(run.read_metrics()[-1])


def test_a_job_that_can_never_start_is_pointed_out(cli, slurm_cluster, reference, tmp_path):
    flags = ("--slurm", "--partition", "brief", "--time", "4h", "--json")
    sent = cli("train", reference.recipe, "--out", tmp_path / "run", *flags)
    call("scancel", sent.json["job_id"])
    # The reason is PartitionConfig at first, and PartitionTimeLimit once the scheduler has run.
    assert "cannot start as it is: Slurm says Partition" in sent.err


def test_a_job_that_gets_no_usable_gpu_trains_nothing(slurm_cluster, reference, tmp_path):
    """The cluster's GPUs are placeholders."""
    recipe = Recipe.load(reference.run.recipe)
    sent = submit(training_job(recipe, tmp_path / "run", SlurmOptions(gpus=1)))
    slurm_cluster.wait()
    assert "asked for GPUs, and can use none" in sent.log.read_text()
    assert slurm_cluster.job(sent.job_id).items() >= {"Restarts": "0", "ExitCode": "2:0"}.items()
    assert [path.name for path in (tmp_path / "run").glob("[!.]*")] == ["slurm"]


def test_a_wrong_account_is_pointed_out(cli, slurm_cluster, reference, tmp_path):
    flags = ("--slurm", "--partition", "private", "--account", "stranger", "--json")
    sent = cli("train", reference.recipe, "--out", tmp_path / "run", *flags)
    call("scancel", sent.json["job_id"])
    assert "(private allows lab)" in sent.err


def test_prepare_as_an_array_equals_prepare_here(cli, slurm_cluster, tmp_path, monkeypatch):
    (tmp_path / FOLDER).mkdir()
    monkeypatch.chdir(tmp_path / FOLDER)
    inputs = [write_corpus(Path(f"part {seed}.jsonl"), seed=seed) for seed in range(3)]
    command = ("prepare", *inputs, "--tokenizer", "bytes", "--json")
    cli(*command, "--out", "here")
    cli(*command, "--out", FOLDER, "--slurm", "--shards", 2)
    slurm_cluster.wait()
    assert len(list(Path(FOLDER, "slurm").glob("*.log"))) == 2

    def contents(folder):
        return {file.name: file.read_bytes() for file in Path(folder).glob("[!.]*.*")}

    assert contents(FOLDER) == contents("here") != {}
