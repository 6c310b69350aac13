"""Which contenders of throughput.py fit in a device's memory together."""

import psutil
import torch


class Room:
    def __init__(self, device, nproc):
        self.is_gpu, self.nproc = device.type == "cuda", nproc
        free = torch.cuda.mem_get_info()[0] if self.is_gpu else psutil.virtual_memory().available
        self.bytes = 0.9 * free

    def peak(self, job):
        """Roughly. On a CPU treadle's is half a peer's. On a GPU compiling halves activations."""
        shape, tokens = job["shape"], job["micro_batch_size"] * job["seq_len"]
        activations = tokens * (16 * shape["vocab_size"] + 120 * shape["width"] * shape["layers"])
        if self.is_gpu:
            return 2**30 + 20 * job["parameters"] / self.nproc + activations / (1 + job["compile"])
        peak = 2**30 + 20 * job["parameters"] + activations
        return peak / 2 if job["trainer"] == "treadle" else peak

    def resting(self, job):
        """Between its turns on a GPU, a contender holds only its weights and moments."""
        return 2**30 + 12 * job["parameters"] / self.nproc if self.is_gpu else self.peak(job)

    def holds(self, jobs, stepping):
        extra = sum(self.peak(job) - self.resting(job) for job in stepping)
        return sum(map(self.resting, jobs)) + extra <= self.bytes

    def heats(self, ours, others, at_once):
        """treadle is in every heat, with as many others as asked for or as fit."""

        def fits(heat):
            return len(heat) <= at_once if at_once else self.holds(heat, [max(heat, key=self.peak)])

        heats = []
        for job in others:
            if not heats or not fits([*heats[-1], job]):
                heats.append([ours])
            heats[-1].append(job)
        return heats

    def waves(self, heat):
        """The heat's indices, in groups that take their first step at the same time."""
        if not self.is_gpu:  # Compiling needs one core. Steps taken together take twice as long.
            compiling = [index for index, job in enumerate(heat) if job["compile"] is True]
            return [compiling, *([index] for index in range(len(heat)) if index not in compiling)]
        smallest, *others = sorted(range(len(heat)), key=lambda index: self.peak(heat[index]))
        waves = [[smallest]]
        for index in others:
            if not self.holds(heat, [heat[at] for at in (*waves[-1], index)]):
                waves.append([])
            waves[-1].append(index)
        return waves
