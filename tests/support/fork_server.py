"""A Python that imports torch and treadle once, and then forks for each request of `forks.Fork`."""

import gc
import importlib
import json
import os
import runpy
import socket
import sys
from contextlib import suppress

PRELOADED = [
    *("torch._dynamo", "torch.distributed.fsdp", "matplotlib.figure"),
    *(f"treadle.cli.{name}" for name in ("main", "campaign", "data", "mix", "train")),
    *("treadle.training.attempt", "treadle.campaign.driver"),
]


def serve(requests):
    """Returns in each fork, with its request and its three streams. The server itself exits."""
    while descriptors := socket.recv_fds(requests, 1, 4)[1]:
        if os.fork() == 0:
            requests.close()
            return fork_and_report(*descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        os.waitpid(-1, os.WNOHANG)
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    os._exit(0)


def fork_and_report(channel, *streams):
    """Only a parent can learn an exit code, so this process stays behind to pass it on."""
    with open(channel, "rb", closefd=False) as file:
        request = json.load(file)
    child = os.fork()
    if child == 0:
        os.close(channel)
        return request, streams
    for stream in streams:
        os.close(stream)
    with suppress(BrokenPipeError):
        os.write(channel, b"%d\n" % child)
        os.write(channel, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os._exit(0)


def become(request, streams):
    import torch

    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    if request["start_new_session"]:
        os.setsid()
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", torch.get_num_threads())))
    match request["arguments"]:
        case ["-c", program, *arguments]:
            sys.argv = ["-c", *arguments]
            exec(program, {"__name__": "__main__"})
        case ["-m", module, *arguments]:
            sys.argv = ["-m", *arguments]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case arguments:
            sys.argv = arguments
            runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    gc.disable()
    for name in PRELOADED:
        importlib.import_module(name)
    assert "huggingface_hub.constants" not in sys.modules, "it would keep this environment"
    gc.freeze()
    gc.enable()
    become(*serve(socket.socket(fileno=int(sys.argv[1]))))
