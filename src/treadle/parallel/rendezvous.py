"""How the ranks find each other, and the sockets that this takes."""

import os
import resource
import socket
import sys
from datetime import timedelta

import torch.distributed as dist

from treadle.errors import InputError, TreadleError

_LOOPBACK = "127.0.0.1"
# A rank has a socket to each peer in each of three gloo groups, and rank 0 one more for the store.
_SOCKETS_PER_PEER = 4
_OTHER_FILES = 256


def open_store(rank: int, size: int, timeout: timedelta) -> dist.Store:
    """The store that torchrun's variables describe. On one host, all of it stays on loopback."""
    _allow_sockets(size)
    on_one_host = os.environ.get("LOCAL_WORLD_SIZE") == str(size)
    if on_one_host:
        interface = "lo" if sys.platform == "linux" else "lo0"
        os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
    try:
        if on_one_host and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            store = _loopback_store(int(os.environ.get("MASTER_PORT", "")), rank, size, timeout)
        else:
            store, _, _ = next(dist.rendezvous("env://", timeout=timeout))
    except (ValueError, OSError, dist.DistError) as error:
        raise TreadleError(f"The job's processes did not all meet: {error}") from error
    # torchrun keeps one store across its restarts.
    return dist.PrefixStore(f"treadle-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def _loopback_store(port: int, rank: int, size: int, timeout: timedelta) -> dist.Store:
    """Whatever address it is given, a store that opens its own socket listens on all."""
    listener = socket.create_server((_LOOPBACK, port)).detach() if rank == 0 else None
    return dist.TCPStore(_LOOPBACK, port, size, rank == 0, timeout, master_listen_fd=listener)


def _allow_sockets(size: int) -> None:
    """Raise the soft limit on open files, which is commonly 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = _SOCKETS_PER_PEER * size + _OTHER_FILES
    wanted = 4 * needed  # NCCL and the mesh's groups take more, by the layout.
    if hard != resource.RLIM_INFINITY:
        if hard < needed:
            raise InputError(
                f"{size} processes need {needed} open files each, and `ulimit -Hn` is {hard} "
                f"on {socket.gethostname()}. Have that limit raised, or use fewer processes."
            )
        wanted = min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
