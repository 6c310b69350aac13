"""Recording work as CUDA graphs, each of which the host then launches with one call."""

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

Work = Callable[[], None]


def capture(phases: Sequence[Work]) -> list[Work]:
    """For each phase, what repeats its kernels on the same memory. The phases first run twice."""
    # A graph that is freed takes cuBLAS's workspace for its stream along, even if others use it.
    gc.collect()
    stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
    graphs = [torch.cuda.CUDAGraph() for _ in phases]
    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(stream):
            for phase in phases:  # Libraries set themselves up, and kernels are compiled.
                phase()
            with _refusing_waits():  # Within a capture, a wait would leave PyTorch in disorder.
                for phase in phases:
                    phase()
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            for graph, phase in zip(graphs, phases, strict=True):
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    phase()
                finally:
                    graph.capture_end()
    finally:
        torch.cuda.synchronize()
    return [graph.replay for graph in graphs]


@contextmanager
def _refusing_waits() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
