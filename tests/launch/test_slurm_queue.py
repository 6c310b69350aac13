"""What treadle asks of Slurm, and what it makes of the answers."""

import os
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest

from support.campaigns import tiny_campaign
from support.slurm import wait_until
from treadle.campaign.trials import runner
from treadle.errors import InputError
from treadle.launch.slurm.client import QueuedJob, call
from treadle.launch.slurm.job import Job, job_folder
from treadle.launch.slurm.memory import training_gib
from treadle.launch.slurm.options import SlurmOptions
from treadle.launch.slurm.script import render_script
from treadle.launch.slurm.submission import cancel, poll, submit
from treadle.launch.slurm.training import training_job
from treadle.planning.resolve import resolve_offline
from treadle.recipe.schema import Recipe

LLAMA_8B = {"width": 4096, "layers": 32, "heads": 32, "kv_heads": 8, "ffn": 14336}
LLAMA_8B |= {"vocab_size": 128256, "tie_embeddings": False}


@pytest.fixture
def job(tmp_path):
    def make(name="run", **options):
        return Job(job_folder(tmp_path / name), ("--version",), SlurmOptions(**options))

    return make


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Puts a shell script in the place of one of Slurm's commands."""
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    def write(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    return write


@pytest.mark.parametrize(
    "reason", ["QOSMinGRES", "QOSNotAllowed", "AccountNotAllowed", "JobHoldMaxRequeue", "Novel"]
)
def test_any_reason_but_an_ordinary_one_is_shown(reason):
    assert reason in QueuedJob("7", "PENDING", reason, 0).obstacle
    assert QueuedJob("7", "COMPLETING", reason, 0).obstacle is None


@pytest.mark.parametrize("reason", ["None", "Priority", "Resources", "QOSMaxJobsPerUserLimit"])
def test_waiting_for_ones_turn_is_no_obstacle(reason):
    assert QueuedJob("7", "PENDING", reason, 0).obstacle is None


@pytest.mark.external
def test_jobs_that_slurm_will_never_start_are_pointed_out(slurm_cluster, job):
    held = job("held", extra=("--hold",))
    doomed = submit(job("doomed", extra=("--begin=now+1hour",))).job_id
    jobs = {
        "JobHeldAdmin": held,
        "PartitionDown": job("down", partition="closed"),
        "DependencyNeverSatisfied": job("after", extra=(f"--dependency=afterok:{doomed}",)),
    }
    ids = {reason: submit(each).job_id for reason, each in jobs.items()}
    call("scontrol", "hold", ids["JobHeldAdmin"])
    call("scancel", doomed)
    try:
        for reason, each in jobs.items():
            folder = each.folder
            assert reason in wait_until(lambda f=folder: poll([f])[f].obstacle, reason, 60)
    finally:
        cancel(each.folder for each in jobs.values())


@pytest.mark.external
def test_a_poll_asks_the_controller_for_the_users_jobs_alone(slurm_cluster, job, monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: 65534)  # To squeue, root's 0 means no user.

    def requests():
        counts = re.findall(r"(REQUEST_JOB_\w*INFO) .*?count:(\d+)", call("sdiag"))
        return {name: int(count) for name, count in counts}

    before = requests()
    poll([job().folder])
    assert {name for name, count in requests().items() if count != before.get(name)} == {
        "REQUEST_JOB_USER_INFO"
    }


@pytest.mark.external
def test_a_colleagues_job_is_not_submitted_again(slurm_cluster, job, monkeypatch):
    held = job(extra=("--hold",))
    first = submit(held)
    monkeypatch.setattr(os, "getuid", lambda: 65534)
    second = submit(held)
    cancel([held.folder])
    assert second == replace(first, is_new=False)


def test_a_campaign_leaves_the_controller_alone_for_ten_seconds_and_more(monkeypatch):
    waits = []
    monkeypatch.setattr(runner, "time", SimpleNamespace(monotonic=lambda: sum(waits)))
    driver = SimpleNamespace(
        _slurm=SlurmOptions(),
        _workers=SimpleNamespace(wait=waits.append),
        _stop_if_cancelled=lambda: None,
    )
    runner.Runner._pause(driver, quiet_seconds=0)
    assert sum(waits) == 10
    runner.Runner._pause(driver, quiet_seconds=3600)
    assert sum(waits) == 10 + 60


def test_a_job_is_looked_for_on_the_cluster_that_it_was_sent_to(job, stand_in, monkeypatch):
    """Of the two variables, sbatch reads both and squeue one. See their manuals."""
    sent = job()
    queue = sent.folder.parent.parent / "queue"
    name = 'echo "$@" | sed "s/.*--job-name=\\([^ ]*\\).*/\\1/"'
    cluster = "${SLURM_CLUSTERS:-$SBATCH_CLUSTERS}"
    stand_in("sbatch", f'echo "7|PENDING|0|$({name})|None" >> {queue}-{cluster}; echo "7;far"')
    stand_in("squeue", f'echo "CLUSTER: x"; cat {queue}-$SLURM_CLUSTERS 2>/dev/null; true')
    monkeypatch.setenv("SBATCH_CLUSTERS", "far")
    assert [submit(sent).is_new for _ in range(2)] == [True, False]
    assert queue.with_name("queue-far").exists()
    monkeypatch.setenv("SBATCH_CLUSTERS", "far,near")
    with pytest.raises(InputError, match="name one"):
        submit(sent)


@pytest.mark.parametrize(
    ("place", "passed"),
    [
        ({}, {"SLURM_CPU_BIND", "SLURM_MPI_TYPE", "SLURM_HINT"}),
        ({"SLURM_JOB_ID": "7", "SLURM_MEM_PER_CPU": "9"}, {"SLURM_CPU_BIND", "SLURM_MPI_TYPE"}),
        ({"SLURM_JOB_ID": "7", "SLURM_CPU_BIND_TYPE": "mask_cpu:"}, {"SLURM_MPI_TYPE"}),
    ],
    ids=["login node", "batch script", "bound task"],
)
def test_the_users_settings_reach_a_job_and_those_of_another_job_do_not(monkeypatch, place, passed):
    settings = {"SLURM_CPU_BIND": "none", "SLURM_MPI_TYPE": "none", "SLURM_HINT": "nomultithread"}
    variables = settings | place | {"SBATCH_WAIT": "1", "SBATCH_ARRAY_INX": "0-9"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert {line.partition("=")[0] for line in call("env").splitlines()} & set(variables) == passed


@pytest.mark.external
def test_a_job_is_found_when_a_wrapper_hides_its_id(slurm_cluster, job, stand_in):
    stand_in("sbatch", 'PATH=${PATH#*:} sbatch --quiet "$@"; echo "Budget left: 4000"')
    held = job(extra=("--hold",))
    sent = submit(held)
    assert cancel([held.folder]) == [sent.job_id]


def recipe_8b(*overrides):
    values = {"model": LLAMA_8B, "data": {"sources": {"a": "a"}}, "optimizer": {"name": "adamw"}}
    return resolve_offline(Recipe.from_dict(values, overrides))


def test_a_job_asks_for_the_memory_that_saving_and_offloading_take(tmp_path, monkeypatch):
    one_node = SlurmOptions(gpus=8)
    state_gib = 8.03e9 * 4 / 2**30  # Each of weights, gradients and two moments.
    asked = training_gib(recipe_8b(), one_node)
    assert 3 * state_gib < asked < 512
    assert training_gib(recipe_8b(), replace(one_node, nodes=64)) < asked
    offloading = recipe_8b("parallel.cpu_offload=true", "parallel.shard=8")
    assert training_gib(offloading, one_node) > asked + 4 * state_gib

    def requests(options):
        script = render_script(training_job(recipe_8b(), tmp_path, options))
        return re.findall(r"#SBATCH (--mem\S*)", script)

    assert requests(one_node) == [f"--mem={asked}G"]
    assert requests(replace(one_node, extra=("--mem-per-gpu=9G",))) == ["--mem-per-gpu=9G"]
    monkeypatch.setenv("SBATCH_MEM_PER_NODE", "0")
    assert requests(one_node) == []


@pytest.mark.external
def test_an_estimate_that_slurm_refuses_gives_way_to_its_default(slurm_cluster, job, capsys):
    jobs = [replace(job(str(gib)), memory_gib=gib) for gib in (3, 999)]
    granted = [slurm_cluster.job(submit(each).job_id)["MinMemoryNode"] for each in jobs]
    slurm_cluster.wait()
    assert granted == ["3G", "0"]
    assert "refused --mem=999G" in capsys.readouterr().err
    with pytest.raises(InputError, match="Memory specification"):
        submit(job(extra=("--mem=999G",)))


def test_a_campaigns_jobs_ask_for_memory_and_need_a_torch_with_cuda(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("treadle.launch.slurm.options.metadata.version", lambda _: "2.13.0+cpu")
    monkeypatch.setenv("PATH", str(tmp_path))
    command = ("campaign", "run", tiny_campaign(tmp_path), "--out", tmp_path / "out", "--slurm")
    assert "#SBATCH --mem=17G" in cli(*command, "--gpus", 1, "--dry-run").out
    done = cli(*command, "--gpus", 1)
    assert done.code == 2
    assert "error: This torch was built without CUDA" in done.err
