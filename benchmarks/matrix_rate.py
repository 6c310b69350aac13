"""The best rate at which this machine multiplies large matrices, for throughput.py."""

import itertools
import math
import time

import torch

from treadle.model.cpu.matmul import own_matmul
from treadle.model.cpu.onednn import onednn_matmul
from treadle.model.kernels import Kernels
from treadle.training.heap import keep_freed_memory

SECONDS_BETWEEN_SAMPLES = 20


class MatrixRate:
    """A shared host's speed drifts, so samples are taken all through a run."""

    def __init__(self, device, dtype):
        keep_freed_memory()
        self.device, self.dtype, self.sampled_at = device, dtype, -math.inf
        self.best = 0.0
        """Operations per second of the fastest product, through any library or treadle's own."""
        on_cpu = device.type == "cpu"
        others = {onednn_matmul: Kernels(onednn=True), own_matmul: Kernels(own_products=True)}
        usable = [f for f in others if on_cpu and others[f].are_available(dtype, 0)]
        sides = (1024, 2048) if on_cpu else (8192, 16384)
        self.trials = list(itertools.product([torch.mm, *usable], sides))

    def sample_if_due(self):
        if time.monotonic() - self.sampled_at < SECONDS_BETWEEN_SAMPLES:
            return
        for product, side in self.trials:
            left, right = torch.randn(2, side, side, dtype=self.dtype, device=self.device)
            for _ in range(4):
                started = time.perf_counter()
                product(left, right.T)[0, 0].item()
                self.best = max(self.best, 2 * side**3 / (time.perf_counter() - started))
        self.sampled_at = time.monotonic()
