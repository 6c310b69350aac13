"""The processes of a job, and the small agreements between them."""

import atexit
import gc
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from treadle.errors import InputError, TreadleError
from treadle.parallel.devices import only_gpu, rank_device, refuse_shared_gpus
from treadle.parallel.rendezvous import open_store

T = TypeVar("T")

# The watchdog ends a stalled job, and unlike a collective's own timeout it can name the rank.
COLLECTIVE_TIMEOUT = timedelta(days=7)


@dataclass
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    per_node: int = 1
    control: dist.ProcessGroup | None = None
    """For values on the host. Using it never makes the host wait for the device."""
    saving: dist.ProcessGroup | None = None
    """For the thread that writes checkpoints."""
    ticks: int = 0
    """Rises with any progress, equally on all ranks of a worker. The watchdog reads it."""
    members: dist.ProcessGroup | None = None
    """For values on the device, where this world is a part of the job."""
    across: dist.ProcessGroup | None = field(default=None, init=False)
    """After `divide`: the ranks that hold the same slices for other workers."""
    _part: "World | None" = field(default=None, init=False)
    _long_works: int = field(default=0, init=False)
    _long_work_ended: float = field(default=-math.inf, init=False)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def everyone(self) -> dist.ProcessGroup | None:
        return (self.members or dist.group.WORLD) if self.size > 1 else None

    @property
    def of_worker(self) -> "World":
        """The ranks that compute one gradient with this one. Only these wait in every step."""
        return self._part or self

    def divide(self, parts: int) -> None:
        """Into equal runs of ranks for independent workers. All ranks call it together."""
        if parts == 1:
            return
        size = self.size // parts
        self._part = World(self.device, self.rank % size, size, min(size, self.per_node))
        self.across = self.everyone
        if size > 1:
            runs = [list(range(first, first + size)) for first in range(0, self.size, size)]
            self._part.members, self._part.control = _own_group(runs), _own_group(runs, "gloo")
            self.across = _own_group([list(ranks) for ranks in zip(*runs, strict=True)])

    def gather_counts(self, counts: Sequence[int]) -> list[list[int]]:
        """Every rank's integers."""
        self.ticks += 1
        if self.size == 1:
            return [list(counts)]
        mine = torch.tensor(counts, dtype=torch.int64)
        gathered = [torch.empty_like(mine) for _ in range(self.size)]
        dist.all_gather(gathered, mine, group=self.control)
        return torch.stack(gathered).tolist()

    def give_counts(self, counts: Sequence[int]) -> None:
        """Take part in the others' `gather_counts`, without waiting for them."""
        mine = torch.tensor(counts, dtype=torch.int64)
        gathered = [torch.empty_like(mine) for _ in range(self.size)]
        dist.all_gather(gathered, mine, group=self.control, async_op=True)

    def any(self, flag: bool) -> bool:
        return any(row[0] for row in self.gather_counts([flag]))

    def gather(self, value: T) -> list[T]:
        self.ticks += 1
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.control)
        return values

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Long work of this rank's own, which the watchdog does not take for a hang."""
        self._long_works += 1
        try:
            yield
        finally:
            self._long_work_ended = time.monotonic()
            self._long_works -= 1

    def was_busy(self, within_seconds: float) -> bool:
        return self._long_works > 0 or time.monotonic() - self._long_work_ended < within_seconds

    def on_each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result of work that may take long. One rank's failure is raised on all."""
        outcome: Any
        try:
            with self.busy():
                outcome = work()
        except (TreadleError, OSError) as error:
            if self.size == 1:
                raise
            outcome = error if self.is_main else type(error)(f"rank {self.rank}: {error}")
        outcomes = self.gather(outcome)
        for failure in outcomes:
            if isinstance(failure, Exception):
                raise failure
        return outcomes

    def on_main(self, work: Callable[[], T]) -> T:
        """Rank 0's result, on all ranks."""
        result: Any = self.on_each(work if self.is_main else lambda: None)[0]
        return result  # type: ignore[no-any-return]


def _own_group(groups: list[list[int]], backend: str | None = None) -> dist.ProcessGroup:
    own: dist.ProcessGroup
    own, _ = dist.new_subgroups_by_enumeration(groups, COLLECTIVE_TIMEOUT, backend)
    return own


def join_world(device_name: str, timeout: float) -> World:
    """Join the job that torchrun's variables describe, or be a job of one process."""
    size = int(os.environ.get("WORLD_SIZE", "1"))
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", size))
    device = rank_device(device_name)
    if size == 1:
        return World(device)
    if device.type == "mps":
        device = torch.device("cpu")  # MPS has no collectives.
    control, saving = _connect(device.type, size, timeout)
    world = World(device, dist.get_rank(), size, per_node, control, saving)
    if device.type == "cuda":
        refuse_shared_gpus(world.gather(only_gpu()))
    return world


@cache
def _connect(
    device_type: str, size: int, timeout: float
) -> tuple[dist.ProcessGroup, dist.ProcessGroup]:
    if not dist.is_initialized():
        if "RANK" not in os.environ:
            raise InputError(f"WORLD_SIZE is {size}, but RANK is not set. Set both, or neither.")
        rank = int(os.environ["RANK"])
        store = open_store(rank, size, timedelta(seconds=max(timeout, 120)))
        _start_group(device_type, store, rank, size)
    return (
        dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT),
        dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT),
    )


def _start_group(device_type: str, store: dist.Store, rank: int, size: int) -> None:
    backend = "cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo"
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=COLLECTIVE_TIMEOUT
    )
    atexit.register(_disconnect)


def _disconnect() -> None:
    _connect.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()
    gc.collect()  # A group's threads end with its last reference, and must before Python does.


def ensure_process_group(device: torch.device) -> None:
    """FSDP2 needs a process group even where it only offloads for a single process."""
    if not dist.is_initialized():
        _start_group(device.type, dist.HashStore(), rank=0, size=1)
