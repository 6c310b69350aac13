"""A task of `srun` as a rank of `torch.distributed`."""

import re
from collections.abc import Mapping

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
    job, step = int(environment["SLURM_JOB_ID"]), int(environment["SLURM_STEP_ID"])
    # Jobs that share a node, and steps that share a job, need different ports.
    port = _PORTS[(job * 61 + step) % len(_PORTS)]
    return {
        "RANK": environment["SLURM_PROCID"],
        "WORLD_SIZE": str(tasks),
        "LOCAL_RANK": environment["SLURM_LOCALID"],
        "LOCAL_WORLD_SIZE": str(tasks_by_node[int(environment["SLURM_NODEID"])]),
        "MASTER_ADDR": environment.get("MASTER_ADDR")
        or _address(first_node(environment["SLURM_STEP_NODELIST"])),
        "MASTER_PORT": environment.get("MASTER_PORT") or str(port),
    }


def first_node(nodes: str) -> str:
    """'gpu[03-06,09],big1' -> 'gpu03'."""
    return re.sub(r"\[(\w+)[^]]*]", r"\1", nodes).partition(",")[0]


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
