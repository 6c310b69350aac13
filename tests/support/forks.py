"""Real Python processes that start at once: forks of a server that has already imported torch.

They run this checkout's treadle, and are not children of the process that asked for them. A test
of how treadle starts, or of which copy of it runs, needs `subprocess`.
"""

import atexit
import json
import os
import select
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

_SERVER = Path(__file__).with_name("fork_server.py")


def popen(command, *, env=None, server=0, **options):
    """As `subprocess.Popen([sys.executable, "-P", ...])`. Each `server` has its own hash seed."""
    env = dict(os.environ if env is None else env)
    assert command[:2] == [sys.executable, "-P"]
    if env.get("PYTHONPATH") != _usual_environment().get("PYTHONPATH"):  # Too late for a fork.
        return subprocess.Popen(command, env=env, **options)
    return Fork(_server(server), command[2:], env, **options)


def check_output(command):
    """What a command prints, on one thread. It must succeed."""
    with popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=subprocess.PIPE) as fork:
        output = fork.stdout.read()
    assert fork.returncode == 0
    return output.decode()


@cache
def _usual_environment():
    return dict(os.environ)


def remember_environment():
    """For the servers, before any test has changed it."""
    _usual_environment()


@cache
def _server(number):
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                _SERVER,
                str(theirs.fileno()),
            ],
            env=_usual_environment(),
            pass_fds=[theirs.fileno()],
        )
    atexit.register(process.wait)
    atexit.register(ours.close)  # The last comes first.
    return ours


class Fork:
    """As much of `subprocess.Popen` as is needed. Its pipes are binary and unbuffered."""

    def __init__(
        self,
        server,
        arguments,
        env,
        *,
        stdin=None,
        stdout=None,
        stderr=None,
        bufsize=0,
        start_new_session=False,
    ):
        assert bufsize == 0
        self.returncode = None
        ours, theirs = socket.socketpair()
        with ours, theirs, ExitStack() as sent:
            streams = [_stream(n, each, sent) for n, each in enumerate((stdin, stdout, stderr))]
            self.stdin, self.stdout, self.stderr = (pipe for pipe, _ in streams)
            socket.send_fds(server, [b"."], [theirs.fileno(), *(end for _, end in streams)])
            theirs.close()
            request = {"arguments": arguments, "env": env, "cwd": Path.cwd()}
            request["start_new_session"] = start_new_session
            ours.sendall(json.dumps(request, default=str).encode())
            ours.shutdown(socket.SHUT_WR)
            self._reports = os.fdopen(os.dup(ours.fileno()), "rb", 0)
        self.pid = int(self._reports.readline())

    def poll(self):
        if self.returncode is None and select.select([self._reports], [], [], 0)[0]:
            self.wait()
        return self.returncode

    def wait(self, timeout=None):
        if self.returncode is None:
            if not select.select([self._reports], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired(self.pid, timeout)
            with self._reports:
                self.returncode = int(self._reports.readline())
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pipe in filter(None, (self.stdout, self.stderr, self.stdin)):
            pipe.close()
        self.wait()


def _stream(number, wanted, sent):
    """Our end of a pipe, if one is wanted, and the descriptor that the fork gets."""
    if wanted != subprocess.PIPE:
        return None, number if wanted is None else wanted.fileno()
    reader, writer = os.pipe()
    ours, theirs = (writer, reader) if number == 0 else (reader, writer)
    sent.callback(os.close, theirs)
    return os.fdopen(ours, "wb" if number == 0 else "rb", 0), theirs
