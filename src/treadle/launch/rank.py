"""One process among several: under torchrun, under srun, or as a child of `--nproc`."""

import atexit
import ctypes
import gc
import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

from treadle.errors import EXIT_FAILED, TreadleError
from treadle.files import read_json, write_json
from treadle.launch.slurm.training import side_job_spawner
from treadle.plugins.registry import load_plugins
from treadle.recipe.schema import Recipe
from treadle.run_folder import Result
from treadle.training.hooks.base import Hook, RunInfo
from treadle.training.stopping import STOP_SIGNALS, handle

_PR_SET_PDEATHSIG = 1


class _EarlySignal(Hook):
    """Keeps a signal that comes during start-up until the run can answer it with a save."""

    def __init__(self) -> None:
        self.number: int | None = None

    def receive(self, number: int) -> None:
        self.number = number

    def on_start(self, run: RunInfo) -> None:
        if self.number is not None:
            signal.raise_signal(self.number)


def train_as_rank(
    recipe: Recipe, out: Path, *, stop_at: int | None, continue_from: Path | None, started: float
) -> Result:
    """Train in a process that exists for nothing else.

    No stop signal ends it, before the run or after, since that would take its peers down unsaved.
    """
    early = _EarlySignal()
    handle(early.receive)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    from treadle.training.run import launch_run

    try:
        spawn = side_job_spawner(recipe)
        return launch_run(
            recipe,
            out,
            stop_at=stop_at,
            hooks=[early],
            continue_from=continue_from,
            spawn=spawn,
            started=started,
        )
    finally:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)


def error_path(mailbox: Path, rank: int) -> Path:
    """Where a child of `--nproc` leaves its error, so that the user sees one and not N."""
    return mailbox / f"error-{rank}.json"


def _die_with(launcher: int) -> None:
    if sys.platform == "linux":  # The kernel's way also ends a rank that is stuck.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.5)
        os._exit(EXIT_FAILED)

    threading.Thread(target=watch, daemon=True).start()


def _serve_launcher(mailbox: Path) -> None:
    request = read_json(mailbox / "request.json")
    _die_with(request["launcher"])
    try:
        load_plugins(request["plugins"])
        train_as_rank(
            Recipe.from_dict(request["recipe"]),
            Path(request["out"]),
            stop_at=request["stop_at"],
            continue_from=request["continue_from"] and Path(request["continue_from"]),
            started=request["started"],
        )
    except Exception as error:
        is_planned = isinstance(error, TreadleError | OSError)
        report = {
            "message": str(error) if is_planned else f"{type(error).__name__}: {error}",
            "traceback": None if is_planned else traceback.format_exc(),
            "exit_code": getattr(error, "exit_code", EXIT_FAILED),
        }
        write_json(error_path(mailbox, int(os.environ["RANK"])), report)
        sys.stderr.flush()
        os._exit(EXIT_FAILED)  # An orderly exit might wait for peers that wait for us.


if __name__ == "__main__":
    atexit.register(gc.freeze)  # As in `treadle` itself, for a quick exit.
    _serve_launcher(Path(sys.argv[1]))
