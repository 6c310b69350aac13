"""`--nproc`: starting the ranks on this machine and watching over them.

torchrun would do, except that it kills its ranks 30 seconds after a signal, saved or not, and
turns every exit code into 1.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from treadle.console import note
from treadle.errors import EXIT_BAD_INPUT, InputError, TreadleError
from treadle.files import read_json, write_json
from treadle.launch.outcome import NextResult
from treadle.launch.rank import error_path
from treadle.launch.signals import handling
from treadle.locks import folder_lock
from treadle.plugins.registry import plugin_files
from treadle.recipe.schema import Recipe
from treadle.run_folder import Result, RunFolder
from treadle.training.stopping import STOP_SIGNALS

_POLL_SECONDS = 0.05
Process = subprocess.Popen[bytes]


def train_in_processes(
    recipe: Recipe,
    out: Path,
    nproc: int,
    *,
    stop_at: int | None,
    continue_from: Path | None,
    started: float,
) -> Result:
    """Train a recipe that has been through `preflight`, and return what rank 0 recorded."""
    folder = RunFolder(out)
    request = {
        "launcher": os.getpid(),
        "recipe": recipe.to_dict(),
        "plugins": [plugin.file for plugin in plugin_files()],
        "out": out,
        "started": started,  # The monotonic clock is the machine's, not the process's.
        "stop_at": stop_at,
        "continue_from": continue_from,
    }
    next_result = NextResult(folder)
    received: list[int] = []
    with tempfile.TemporaryDirectory(prefix="treadle-") as name, handling(received.append):
        mailbox = Path(name)
        write_json(mailbox / "request.json", request)
        with _ranks(mailbox, nproc) as ranks:
            codes = _wait(ranks, received, recipe.parallel.timeout)
        recorded = next_result.read()
        if any(codes) and (recorded is None or recorded.status == "failed"):
            raise _record_failure(folder, _first_failure(codes, mailbox, recorded))
    result = folder.read_result()
    if result is None:
        raise TreadleError(f"The ranks ended without writing {folder.result}.")
    return result


@contextmanager
def _ranks(mailbox: Path, nproc: int) -> Iterator[list[Process]]:
    environment = _shared_environment(nproc)
    # Without -P, a user's tokenize.py in the working folder would replace Python's.
    command = [sys.executable, "-P", "-m", "treadle.launch.rank", str(mailbox)]
    ranks: list[Process] = []
    try:
        # Children inherit the mask, so a signal waits until they have a handler for it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            for rank in map(str, range(nproc)):
                own = {"RANK": rank, "LOCAL_RANK": rank}
                ranks.append(subprocess.Popen(command, env=environment | own))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        yield ranks
    finally:
        for process in ranks:
            process.kill()
        for process in ranks:
            process.wait()


def core_count() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _shared_environment(nproc: int) -> dict[str, str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return {
        "OMP_NUM_THREADS": str(max(1, core_count() // nproc)),
        **os.environ,
        "WORLD_SIZE": str(nproc),
        "LOCAL_WORLD_SIZE": str(nproc),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }


def _wait(ranks: list[Process], received: list[int], timeout: float) -> list[int | None]:
    """The exit codes, as soon as one rank has failed or all are done."""
    has_forwarded = False
    deadline = float("inf")
    while True:
        codes = [process.poll() for process in ranks]
        if codes[0] == 0:  # The run is recorded. The others have only to exit.
            deadline = min(deadline, time.monotonic() + timeout)
        if any(codes) or None not in codes or time.monotonic() > deadline:
            return codes
        if received.count(signal.SIGINT) > 1:
            raise KeyboardInterrupt
        if received and not has_forwarded:
            has_forwarded = True
            for process in ranks:
                process.send_signal(signal.SIGTERM)
        time.sleep(_POLL_SECONDS)


def _first_failure(codes: list[int | None], mailbox: Path, recorded: Result | None) -> TreadleError:
    """The cause, and not the broken connections that the other ranks then report."""
    for rank, code in enumerate(codes):
        if code is not None and code < 0:
            cause = signal.strsignal(-code)
            hint = " The machine may have run out of memory." if -code == signal.SIGKILL else ""
            return TreadleError(f"rank {rank} died of signal {-code} ({cause}).{hint}")
    paths = {rank: error_path(mailbox, rank) for rank in range(len(codes))}
    reported = sorted((p.stat().st_mtime_ns, rank) for rank, p in paths.items() if p.exists())
    if not reported:
        if recorded and recorded.reason:  # The watchdog writes down its verdict, and exits.
            return TreadleError(recorded.reason)
        rank, code = next((rank, code) for rank, code in enumerate(codes) if code)
        return TreadleError(f"rank {rank} exited with code {code}.")
    rank = reported[0][1]
    report = read_json(paths[rank])
    if report["exit_code"] == EXIT_BAD_INPUT:
        return InputError(report["message"])
    if report["traceback"] is None:
        return TreadleError(report["message"])
    note(report["traceback"].rstrip())
    return TreadleError(f"rank {rank} failed with {report['message']}")


def _record_failure(folder: RunFolder, error: TreadleError) -> TreadleError:
    """Write the result that rank 0 had no time for, or wrote without knowing the cause."""
    if isinstance(error, InputError):
        return error
    with suppress(InputError, OSError), folder_lock(folder.path):
        last = (folder.read_metrics() or [{}])[-1]
        result = folder.read_result() or Result(
            "failed", last.get("step", 0), last.get("tokens", 0)
        )
        if result.status == "failed":
            folder.write_result(replace(result, reason=str(error)))
    return error
