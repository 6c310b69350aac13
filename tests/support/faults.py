"""Trains one recipe many times, each with a fault at another write, and then resumes it.

It forks for each run, so that torch is imported only once.
"""

import errno
import json
import os
import signal
import sys
from pathlib import Path

import treadle
import treadle.training.attempt
from treadle.checkpoint.reader import open_checkpoint
from treadle.run_folder import RunFolder

CHANGES = ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.truncate")


def in_child(recipe, out, fault=None, at=None):
    """How a run ended, and how many writes it came to."""
    count = out.with_suffix(".count")
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        return status, int(count.read_text()) if count.exists() else None
    writes = 0

    def audit(event, arguments):
        nonlocal writes
        opens = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        path = str(arguments[0]) if opens or event in CHANGES else "/"
        if not path.startswith(f"{out}/") and path.startswith("/"):  # rmtree's are relative.
            return
        writes += 1
        if fault == "kill" and writes == at:
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "full" and writes >= at and (opens or event == "os.mkdir"):
            raise OSError(errno.ENOSPC, "No space left on device")

    sys.addaudithook(audit)
    status = 70
    try:
        status = int(treadle.train(recipe, out).status != "finished")
        count.write_text(str(writes))
    except (treadle.TreadleError, OSError):
        status = 1
    finally:
        os._exit(status)


if __name__ == "__main__":
    import torch._dynamo  # noqa: F401

    root, fault, trials = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
    recipe = treadle.Recipe.load(root / "recipe.yaml")
    _, total = in_child(recipe, root / "whole")
    outcomes = []
    for at in range(1, total + 1, max(1, total // trials) | 1):
        folder = RunFolder(root / f"at-{at}")
        status, _ = in_child(recipe, folder.path, fault, at)
        saved = folder.checkpoint_steps()
        for step in saved:
            open_checkpoint(folder.checkpoint(step)).verify()
        resumed, _ = in_child(recipe, folder.path)
        outcomes.append(
            {"run": folder.path.name, "status": status, "saved": saved, "resumed": resumed}
        )
    print(json.dumps(outcomes))
