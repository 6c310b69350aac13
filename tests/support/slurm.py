"""A real Slurm cluster of two nodes on loopback, which lasts as long as the test session.

It has two placeholder GPUs on each node, and jobs in the partition `urgent` preempt all others.
"""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.needs import lacking
from treadle.launch.slurm.client import call, describe

NODES = ("left", "right")
PREEMPTIBLE = {
    "main": "PreemptMode=REQUEUE Default=YES",
    "scavenge": "PreemptMode=CANCEL",
    "patient": "PreemptMode=REQUEUE GraceTime=60",
}
PROGRAMS = ("munged", "mungekey", "slurmctld", "slurmd", "sbatch", "srun")


def wait_until(condition, what, timeout=300):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)
    return value


@dataclass
class Cluster:
    folder: Path

    def job_ids(self):
        """Of every job that was ever submitted here."""
        return sorted(set(call("squeue", "-h", "--states=all", "--format=%F").split()))

    def job(self, job_id):
        return describe("job", job_id)

    def wait(self, *job_ids):
        """Until these jobs, or all jobs, have left the queue."""

        def have_left():
            queued = set(call("squeue", "-h", "--format=%F").split())
            return not (queued & set(job_ids) if job_ids else queued)

        wait_until(have_left, "the jobs to end")


def _free_ports(count):
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


def _configuration(folder):
    host = socket.gethostname().partition(".")[0]
    controller_port, *node_ports = _free_ports(1 + len(NODES))
    settings = {
        "ClusterName": "treadle",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "SlurmctldPort": controller_port,
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
        "SlurmUser": "root",
        # A requeued job waits until its old credential has expired.
        "AuthInfo": f"socket={folder}/munge.socket,cred_expire=5",
        "StateSaveLocation": folder / "state",
        "SlurmdSpoolDir": folder / "spool-%n",
        "SlurmctldPidFile": folder / "controller.pid",
        "SlurmdPidFile": folder / "%n.pid",
        # Ranks meet on a port that comes from the job's id, so clusters must not share ids.
        "FirstJobId": controller_port,
        "MinJobAge": 3600,
        # Containers have no cgroups to give, and fewer cores than the nodes claim.
        "ProctrackType": "proctrack/linuxproc",
        "SlurmdParameters": "config_overrides",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
        "PreemptType": "preempt/partition_prio",
        "PreemptMode": "REQUEUE",
        "GresTypes": "gpu",
        "MailProg": shutil.which("true"),
        "ReturnToService": 2,
        "KillWait": 30,
    }
    lines = [f"{key}={value}" for key, value in settings.items()]
    lines += [
        f"NodeName={name} NodeHostname={host} NodeAddr=127.0.0.1 Port={port} CPUs=4 "
        "RealMemory=4096 Gres=gpu:2"
        for name, port in zip(NODES, node_ports, strict=True)
    ]
    partitions = PREEMPTIBLE | {"urgent": "PriorityTier=2", "brief": "MaxTime=60"}
    partitions |= {"closed": "State=DOWN", "private": "AllowAccounts=lab"}
    lines += [f"PartitionName={name} Nodes=ALL {rules}" for name, rules in partitions.items()]
    return "\n".join(lines) + "\n"


@contextmanager
def _daemon(folder, name, *command):
    with (folder / f"{name}.log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)
    try:
        yield
    finally:
        process.terminate()
        try:
            process.wait(20)
        except subprocess.TimeoutExpired:
            process.kill()


@contextmanager
def running_cluster():
    with ExitStack() as stack:
        # munge wants a short path that everyone may enter, which pytest's folders are not.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        folder.chmod(0o755)
        (folder / "slurm.conf").write_text(_configuration(folder))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/card[0-1]\n")
        for name in ("card0", "card1"):
            (folder / name).touch()
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        patch.setenv("OMP_NUM_THREADS", "1")

        subprocess.run(["mungekey", "--create", f"--keyfile={folder}/munge.key"], check=True)
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        munge = ("munged", "--foreground", f"--socket={folder}/munge.socket", *files)
        stack.enter_context(_daemon(folder, "munge", *munge))
        wait_until((folder / "munge.socket").exists, "munge", 30)
        stack.enter_context(_daemon(folder, "controller", "slurmctld", "-D", "-c"))
        for node in NODES:
            stack.enter_context(_daemon(folder, node, "slurmd", "-D", "-N", node))
        wait_until(lambda: set(call("sinfo", "-h", "-o", "%t").split()) == {"idle"}, "nodes", 60)

        cluster = Cluster(folder)
        stack.callback(cluster.wait)
        stack.callback(call, "scancel", "--user=root")
        yield cluster


@pytest.fixture(scope="session")
def slurm_cluster():
    if os.geteuid() != 0 or not all(map(shutil.which, PROGRAMS)):
        lacking("needs root, and Debian's slurmctld, slurmd, slurm-client and munge")
    with running_cluster() as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def _brisk_polls(request):
    """Nobody shares the test cluster's controller."""
    with pytest.MonkeyPatch.context() as patch:
        if "slurm_cluster" in request.fixturenames:
            patch.setattr("treadle.campaign.trials.runner._SLURM_CYCLE_SECONDS", (1, 5))
        yield
