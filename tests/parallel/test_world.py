"""Ranks that meet: their sockets, and their GPUs. The GPUs here are only answers to queries."""

import json
import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from treadle.errors import InputError
from treadle.parallel import devices

RANKS = """
import json, os, resource, sys, types
import psutil, torch, torch.distributed as dist
from treadle.errors import TreadleError
from treadle.parallel import world

def rank_main():
    try:
        joined = world.join_world("auto", 60)
    except TreadleError as error:
        return str(error)
    sockets = psutil.Process().net_connections()
    return sum(joined.gather([each.laddr.ip for each in sockets if each.status == "LISTEN"]), [])

exec(sys.argv[1])
children = []
for rank in range(int(os.environ["WORLD_SIZE"])):
    if not (child := os.fork()):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
        os.write(1, json.dumps(rank_main()).encode() + b"\\n")
        if dist.is_initialized():
            dist.barrier()
        os._exit(0)
    children.append(child)
sys.exit(any([os.waitpid(child, 0)[1] for child in children]))
"""
ONE_GPU = """
from treadle.parallel import devices
devices._pick = lambda name: torch.device("cuda")
torch.cuda.device_count = lambda: 1
torch.cuda.current_device = lambda: 0
torch.cuda.set_device = lambda device: None
torch.cuda.get_device_properties = lambda index: types.SimpleNamespace(uuid=UUID)
start = world._start_group
world._start_group = lambda kind, *rest: start("cpu", *rest)
"""


def meet(size, setup=""):
    """For each rank its error, or the addresses that the job listens on."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    job = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_PORT": port}
    environment = os.environ | {"MASTER_ADDR": "127.0.0.1"} | {k: str(v) for k, v in job.items()}
    del environment["GLOO_SOCKET_IFNAME"]
    done = subprocess.run(
        [sys.executable, "-c", RANKS, setup], env=environment, capture_output=True, timeout=300
    )
    assert done.returncode == 0, done.stderr.decode()
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith((b'["', b'"'))]


def test_ranks_on_one_host_listen_on_loopback_and_lift_a_low_limit_on_files():
    low = "limit = resource.RLIMIT_NOFILE; hard = resource.getrlimit(limit)[1]; "
    low += "resource.setrlimit(limit, (psutil.Process().num_fds() + 12, hard))"
    listening = meet(4, low)
    assert len(listening) == 4
    assert set(listening[0]) == {"127.0.0.1"}


def test_too_low_a_hard_limit_on_files_is_named():
    first, second = meet(2, "resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))")
    assert first == second
    assert "`ulimit -Hn` is 200" in first


def test_two_ranks_on_one_gpu_are_refused():
    first, second = meet(2, ONE_GPU.replace("UUID", "'a1'"))
    assert first == second
    assert "Ranks 0 and 1 both have only the GPU a1" in first


def test_ranks_that_are_each_shown_their_own_gpu_meet():
    outcomes = meet(2, ONE_GPU.replace("UUID", "os.environ['RANK']"))
    assert [type(outcome) for outcome in outcomes] == [list, list]


def test_more_ranks_than_gpus_are_refused(monkeypatch):
    cuda = SimpleNamespace(device_count=lambda: 2, current_device=lambda: 0)
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(devices, "_pick", lambda _: torch.device("cuda"))
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(InputError, match=r"this node shows 2\. .*--nproc"):
        devices.rank_device("auto")


@pytest.mark.parametrize(
    ("variable", "value"),
    [("SLURM_GPUS_ON_NODE", "8"), ("SLURM_GPUS_PER_NODE", "h100:8"), ("SLURM_STEP_GPUS", "0")],
)
def test_in_an_allocation_of_gpus_auto_never_means_the_cpu(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(InputError, match="asked for GPUs, and can use none"):
        devices.rank_device("auto")
    assert devices.rank_device("cpu").type == "cpu"
