"""Trying each fast path in a process of its own, so that a crash or a hang has a name."""

import multiprocessing
import os
import signal
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from multiprocessing.connection import Connection

import torch

from treadle.doctor.fast_paths import FastPath, fast_paths
from treadle.doctor.trial import Verdict, title, try_path

_MOST_SECONDS, _MOST_AT_ONCE = 600, 6


def try_fast_paths() -> Iterator[Verdict]:
    """Each verdict as it comes."""
    os.environ["PYTHONSAFEPATH"] = "1"  # Or the server would import from the working folder.
    multiprocessing.get_context("forkserver").set_forkserver_preload([__name__, "torch._dynamo"])
    at_once = min(_MOST_AT_ONCE, torch.get_num_threads())
    again = []
    with ThreadPoolExecutor(at_once) as pool:
        trials = {pool.submit(_try_apart, path): path for path in fast_paths()}
        for trial in as_completed(trials):
            if trial.result().status == "fails" and trials[trial].device == "cuda" and at_once > 1:
                again.append(trials[trial])  # Some clusters admit one process to a GPU.
            else:
                yield trial.result()
    yield from map(_try_apart, again)


def _try_apart(path: FastPath) -> Verdict:
    context = multiprocessing.get_context("forkserver")
    answers, sender = context.Pipe(duplex=False)
    process = context.Process(target=_answer, args=(path, sender))
    process.start()
    sender.close()
    try:
        if not answers.poll(_MOST_SECONDS):
            return Verdict(title(path), "fails", f"it did not end in {_MOST_SECONDS} s")
        verdict: Verdict = answers.recv()
        process.join(timeout=10)
        return verdict
    except EOFError:
        process.join()
        code = process.exitcode or 0
        cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
        return Verdict(title(path), "fails", f"its process died: {cause}")
    finally:
        process.kill()


def _answer(path: FastPath, sender: Connection) -> None:
    try:
        sender.send(try_path(path))
    except Exception as error:
        first_lines = " ".join(str(error).strip().splitlines()[:3])
        sender.send(Verdict(title(path), "fails", f"{type(error).__name__}: {first_lines}"))
