"""When a job comes back and when it does not.

Slurm, the script and the supervisor are real. The trainer is a few lines that start at once and
end as they are told; test_slurm_training.py has the real one.
"""

import re
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from support.slurm import PREEMPTIBLE, wait_until
from treadle.errors import InputError
from treadle.launch.frozen_code import freeze_code
from treadle.launch.slurm.client import call
from treadle.launch.slurm.job import Job, job_folder
from treadle.launch.slurm.options import SlurmOptions
from treadle.launch.slurm.ranks import rank_variables
from treadle.launch.slurm.submission import cancel, poll, submit
from treadle.run_folder import RunFolder

pytestmark = pytest.mark.external

TRAINER = """
import os, signal, sys, time
from pathlib import Path
from treadle.run_folder import Result, RunFolder

folder = RunFolder(Path(sys.argv[1]))
attempt = int(os.environ.get("SLURM_RESTART_COUNT", 0))
ending = sys.argv[2 + attempt]
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGUSR1])
(folder.path / f"attempt-{attempt}").touch()
if ending.isdigit():
    sys.exit(int(ending))
if ending == "signalled":
    signal.sigwait([signal.SIGTERM, signal.SIGUSR1])
    time.sleep(1)  # Nothing may cut a save short.
    print("saved", flush=True)
    ending = "stopped"
if ending == "overdue":
    signal.sigwait([signal.SIGTERM])
    sys.exit(1)
folder.checkpoint(attempt + 1).mkdir(parents=True, exist_ok=True)
folder.write_result(Result(ending, attempt + 1, 0))
sys.exit({"finished": 0, "stopped": 75}.get(ending, 1))
"""


@pytest.fixture
def job(slurm_cluster, tmp_path):
    """Makes a job whose n-th attempt ends in the n-th way."""
    code = freeze_code(tmp_path / "code")
    (code / "treadle" / "__main__.py").write_text(TRAINER)

    def make(name, *endings, stop_at=None, **options):
        out = tmp_path / name
        arguments = (str(out), *endings)
        options = SlurmOptions(**options)
        return Job(job_folder(out), arguments, options, code=code, run=out, stop_at=stop_at)

    return make


def attempts(job):
    """By the highest number, since a signal may end an attempt before it has left its mark."""
    return max((int(path.name[-1]) + 1 for path in job.run.glob("attempt-*")), default=0)


def start(job):
    sent = submit(job)
    wait_until(lambda: attempts(job), "the job to start")
    return sent


def test_how_an_attempt_ends_decides_about_the_next(job, slurm_cluster):
    overdue = job("runs into the limit", "overdue", "finished", time="1h")
    expected = [
        (overdue, 2),
        (job("warned of the limit", "signalled", "finished", time="2m", grace=119), 2),
        (job("finished", "finished"), 1),
        (job("diverged", "diverged"), 1),
        (job("bad input", "2"), 1),
        (job("stop-at", "stopped", "stopped", stop_at=2), 2),
        (job("crash", "1", "finished"), 2),
        (job("crashes with progress", "failed", "failed", "failed", "finished"), 4),
        (job("endless crashes", *"1111"), 3),
    ]
    call("scontrol", "update", f"job={start(overdue).job_id}", "EndTime=now+1")
    logs = [submit(each).log for each, _ in expected]
    slurm_cluster.wait()
    assert {each.run.name: attempts(each) for each, _ in expected} == {
        each.run.name: count for each, count in expected
    }
    assert "Giving up" in logs[-1].read_text()


def test_a_cancelled_job_saves_and_stays_cancelled(job, slurm_cluster):
    run = job("run", "signalled", "finished")
    sent = start(run)
    assert cancel([run.folder]) == [sent.job_id]
    slurm_cluster.wait()
    assert slurm_cluster.job(sent.job_id)["JobState"] == "CANCELLED"
    assert (attempts(run), RunFolder(run.run).read_result().status) == (1, "stopped")


def test_a_job_that_is_being_cancelled_does_not_stand_in_for_a_new_one(job, slurm_cluster):
    run = job("run", "signalled")
    first = start(run)
    cancel([run.folder])
    second = submit(replace(run, arguments=(str(run.run), "finished")))
    slurm_cluster.wait()
    assert second.job_id != first.job_id
    assert RunFolder(run.run).read_result().status == "finished"


def test_preempted_jobs_save_and_come_back(job, slurm_cluster):
    runs = [job(p, "signalled", "finished", partition=p) for p in PREEMPTIBLE]
    for run in runs:
        start(run)
    call("srun", "--partition=urgent", "--nodes=2", "--ntasks=8", "true")
    slurm_cluster.wait()
    assert [RunFolder(run.run).checkpoint_steps() for run in runs] == [[1, 2]] * len(runs)


def test_a_folder_never_has_two_jobs(job, slurm_cluster, monkeypatch):
    monkeypatch.setenv("SQUEUE_PARTITION", "urgent")
    monkeypatch.setenv("SBATCH_JOB_NAME", "mine")
    held = job("run", "finished", extra=("--hold",))
    before = set(slurm_cluster.job_ids())
    with ThreadPoolExecutor() as pool:
        sent = list(pool.map(submit, [held] * 4))
    assert sorted(each.is_new for each in sent) == [False, False, False, True]
    assert set(slurm_cluster.job_ids()) - before == {each.job_id for each in sent}
    assert poll([held.folder])[held.folder].reason == "JobHeldUser"
    with pytest.raises(InputError, match=f"scancel {sent[0].job_id}"):
        submit(replace(held, files={"recipe.yaml": "seed: 1"}))
    cancel([held.folder])
    assert poll([held.folder]) == {}


def test_a_job_that_may_not_be_requeued_says_so_once(job, slurm_cluster):
    sent = submit(job("run", "stopped", extra=("--hold",)))
    call("scontrol", "update", f"job={sent.job_id}", "Requeue=0")
    call("scontrol", "release", sent.job_id)
    slurm_cluster.wait()
    assert sent.log.read_text().count("requeued") == 1
    assert "The same command continues" in sent.log.read_text()


def test_ranks_are_sent_to_a_port_that_is_free(job, slurm_cluster):
    run = job("run", nproc=2, extra=("--hold",))
    program = "import os; print(f'meet at {os.environ.get(\"MASTER_PORT\")};')"
    (run.code / "treadle" / "__main__.py").write_text(program)
    sent = submit(run)
    step = {"STEP_NUM_TASKS": "2", "STEP_TASKS_PER_NODE": "2", "JOB_ID": sent.job_id}
    step |= dict.fromkeys(("STEP_ID", "PROCID", "LOCALID", "NODEID"), "0")
    environment = {f"SLURM_{name}": value for name, value in step.items()}
    usual = int(rank_variables(environment | {"MASTER_ADDR": "127.0.0.1"})["MASTER_PORT"])
    with socket.create_server(("127.0.0.1", usual)):
        call("scontrol", "release", sent.job_id)
        slurm_cluster.wait()
    first, second = re.findall(r"meet at (\d+)", sent.log.read_text())
    assert first == second != str(usual)


def test_slurms_refusal_is_bad_input(job):
    with pytest.raises(InputError, match="invalid partition specified: nowhere"):
        submit(job("run", partition="nowhere"))
