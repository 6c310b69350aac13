"""A task of `srun` as a rank of `torch.distributed`."""

import re
import socket
from collections.abc import Mapping
from contextlib import suppress

from treadle.errors import TreadleError
from treadle.launch.slurm.client import describe

_PORTS = range(15000, 30000)  # Below those that the kernel hands out.


def rank_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """What torchrun would have set, if this is one of several tasks of a step; else nothing.

    A batch script and an interactive shell have a SLURM_PROCID too, but no peers.
    """
    tasks = int(environment.get("SLURM_STEP_NUM_TASKS", "1"))
    if tasks == 1 or "RANK" in environment or "SLURM_PTY_PORT" in environment:
        return {}
    tasks_by_node = _expand_counts(environment["SLURM_STEP_TASKS_PER_NODE"])
    return {
        "RANK": environment["SLURM_PROCID"],
        "WORLD_SIZE": str(tasks),
        "LOCAL_RANK": environment["SLURM_LOCALID"],
        "LOCAL_WORLD_SIZE": str(tasks_by_node[int(environment["SLURM_NODEID"])]),
        "MASTER_ADDR": environment.get("MASTER_ADDR")
        or _address(first_node(environment["SLURM_STEP_NODELIST"])),
        "MASTER_PORT": environment.get("MASTER_PORT") or str(_ports(environment)[0]),
    }


def meeting_place(environment: Mapping[str, str]) -> dict[str, str]:
    """MASTER_ADDR and a free MASTER_PORT, as the batch script finds them on the first node."""
    address = _address(first_node(environment["SLURM_JOB_NODELIST"]))
    for port in _ports(environment):
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("", port))
            return {"MASTER_ADDR": address, "MASTER_PORT": str(port)}
    raise TreadleError(f"No port from {_PORTS[0]} to {_PORTS[-1]} is free on {address}.")


def first_node(nodes: str) -> str:
    """'gpu[03-06,09],big1' -> 'gpu03'."""
    return re.sub(r"\[(\w+)[^]]*]", r"\1", nodes).partition(",")[0]


def _ports(environment: Mapping[str, str]) -> list[int]:
    """Jobs that share a node, and a job's steps and restarts, each start from another port."""
    strides = {"SLURM_JOB_ID": 61, "SLURM_STEP_ID": 1, "SLURM_RESTART_COUNT": 1009}
    first = sum(int(environment.get(name, 0)) * n for name, n in strides.items()) % len(_PORTS)
    return [*_PORTS[first:], *_PORTS[:first]]


def _expand_counts(counts: str) -> list[int]:
    """'8(x2),4' -> [8, 8, 4]."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return [int(count) for count, repeats in groups for _ in range(int(repeats or 1))]


def _address(node: str) -> str:
    """A node's name in Slurm need not be its name on the network."""
    try:
        return describe("node", node)["NodeAddr"]
    except TreadleError:  # As in a container without Slurm's commands.
        return node
