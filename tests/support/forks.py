"""Real treadle processes that start at once: forks of a server that has already imported torch."""

import multiprocessing
import os
import sys

from treadle.cli.main import main
from treadle.data.preparing import input_groups as parts

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(
    [
        *("pytest", "matplotlib.figure", "torch._dynamo"),
        *(f"treadle.cli.{name}" for name in ("main", "campaign", "data", "mix", "train")),
        *("treadle.training.attempt", "treadle.campaign.driver"),
    ]
)


def fork_command(arguments, log, cache):
    """Start `treadle ARGUMENTS` on one thread. `prepare` writes small shards."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "TREADLE_CACHE": str(cache)}
    process = _SERVER.Process(target=_run, args=(list(map(str, arguments)), log, environment))
    process.start()
    return process


def _run(arguments, log, environment):
    import torch

    torch.set_num_threads(1)
    os.environ.clear()
    os.environ.update(environment)
    if arguments[0] == "prepare":  # The other commands start processes, which would not follow.
        assert parts.SMALLEST_SHARD > 1 << 14
        parts.SMALLEST_SHARD = 1 << 14
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.exit(main(arguments))
