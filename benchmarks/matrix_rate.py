"""The best rate at which this machine multiplies large matrices, for throughput.py."""

import itertools
import math
import statistics
import time

import torch

from treadle.kernels.cpu.heap import keep_freed_memory
from treadle.kernels.cpu.matmul import own_matmul
from treadle.kernels.cpu.onednn import onednn_matmul
from treadle.kernels.selection import Kernels

SECONDS_BETWEEN_SAMPLES = 20


class MatrixRate:
    """A shared host's speed drifts, so samples are taken all through a run."""

    def __init__(self, device, dtype):
        keep_freed_memory()
        self.device, self.dtype, self.sampled_at = device, dtype, -math.inf
        self.samples = []
        """Operations per second of the fastest product, through any library or treadle's own."""
        on_cpu = device.type == "cpu"
        others = {onednn_matmul: Kernels(onednn=True), own_matmul: Kernels(own_products=True)}
        usable = [f for f in others if on_cpu and others[f].are_available(dtype, 0)]
        sides = (1024, 2048) if on_cpu else (8192, 16384)
        self.trials = list(itertools.product([torch.mm, *usable], sides))

    @property
    def best(self):
        return max(self.samples)

    def describe(self):
        best, median = self.best / 1e9, statistics.median(self.samples) / 1e9
        return f"best matrix rate {best:,.0f} GFLOP/s (the median sample: {median:,.0f})"

    def sample_if_due(self):
        if time.monotonic() - self.sampled_at >= SECONDS_BETWEEN_SAMPLES:
            self.samples.append(max(self.timed_rates()))
            self.sampled_at = time.monotonic()

    def timed_rates(self):
        for product, side in self.trials:
            left, right = torch.randn(2, side, side, dtype=self.dtype, device=self.device)
            for _ in range(4):
                started = time.perf_counter()
                product(left, right.T)[0, 0].item()
                yield 2 * side**3 / (time.perf_counter() - started)
