"""Tokens per second and peak memory of treadle and its peers, on a CPU or one GPU.

Every contender is a process of its own. They take turns step by step, so that whatever else the
machine does falls on all alike. Each step includes clipping and AdamW.

    python benchmarks/throughput.py                     the 20M model against transformers
    python benchmarks/throughput.py --suite peers       and litgpt, tuned allocators, micro-batches
    python benchmarks/throughput.py --suite levels      17-level weights against float
    python benchmarks/throughput.py --suite gossip      eight packed workers against one
"""

import argparse
import importlib.util
import itertools
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from treadle.model.build import pick_device, pick_dtype
from treadle.model.kernels import onednn_matmul
from treadle.recipe.model import Model
from treadle.training.tuning import keep_freed_memory, processor_name

SHAPE_KEYS = ("width", "layers", "heads", "kv_heads", "ffn", "vocab_size", "tie_embeddings")
SHAPES = {  # The shape, the sequence length, and the sequences in a step on a CPU and on a GPU.
    "20m": ((320, 8, 5, 5, 896, 32000, True), 1024, 4, 128),
    "smollm2": ((576, 30, 9, 3, 1536, 49152, True), 512, 2, 64),
    "proxy": ((128, 2, 2, 2, 384, 2048, True), 256, 16, 256),
    "tiny": ((32, 1, 2, 2, 64, 320, True), 32, 8, 8),
    "1b": ((1792, 24, 28, 28, 5120, 50304, False), 2048, 1, 4),
}
WARM_STEPS = 2


def contenders(suite, batch_size):
    """Names, and how each differs from treadle compiled on the whole batch at once."""
    if suite == "alone":
        return {"treadle": {}, "treadle, eager": {"compile": False}}
    if suite == "levels":
        return {"treadle": {}, "treadle, 17 levels": {"overrides": ["quantize.levels=17"]}}
    if suite == "gossip":
        return {"treadle": {}, "treadle, 8 packed workers": {"overrides": ["gossip.workers=8"]}}
    found = {"treadle": {}}
    trainers, allocators, sizes = ["transformers"], [False], [batch_size]
    if suite == "peers":
        trainers += ["litgpt"] if importlib.util.find_spec("litgpt") else []
        allocators, sizes = [False, True], sorted({batch_size, max(1, batch_size // 4)})
        found |= {f"treadle, micro-batch {size}": {"micro_batch_size": size} for size in sizes[:-1]}
    for trainer, compiled, tuned, size in itertools.product(
        trainers, (False, True), allocators, sizes
    ):
        name = f"{trainer}, {'compiled' if compiled else 'eager'}"
        name += ", tuned allocator" * tuned + f", micro-batch {size}" * (size != batch_size)
        found[name] = {
            "trainer": trainer,
            "compile": compiled,
            "allocator": tuned,
            "micro_batch_size": size,
        }
    return found


class Contender:
    def __init__(self, job):
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("contenders.py"), json.dumps(job)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            text=True,
        )
        self.seconds = []
        self._answer()

    def turn(self):
        started = time.perf_counter()
        print(file=self.process.stdin, flush=True)
        answer = self._answer()
        self.seconds.append(time.perf_counter() - started)
        time.sleep(0.05)  # Its threads spin for a moment before they sleep.
        return answer

    def _answer(self):
        if answer := self.process.stdout.readline():
            return answer
        self.log.seek(0)
        sys.exit(f"A contender failed:\n{self.log.read()[-3000:]}")


def race(jobs, steps):
    """Each job's seconds for every measured step, and its peak memory in bytes."""
    running = {name: Contender(job | {"steps": WARM_STEPS + steps}) for name, job in jobs.items()}
    for _, contender in itertools.product(range(WARM_STEPS - 1 + steps), running.values()):
        contender.turn()
    return {name: (c.seconds[-steps:], int(c.turn())) for name, c in running.items()}


def best_matrix_rate(device, dtype):
    """Operations per second of the fastest large product, through any library at hand."""
    keep_freed_memory()
    on_cpu = device.type == "cpu"
    products = [torch.mm, onednn_matmul] if on_cpu and dtype == torch.float32 else [torch.mm]
    best = 0.0
    for product, side in itertools.product(products, (1024, 2048) if on_cpu else (8192, 16384)):
        left, right = torch.randn(2, side, side, dtype=dtype, device=device)
        for _ in range(6):
            started = time.perf_counter()
            product(left, right.T)[0, 0].item()
            best = max(best, 2 * side**3 / (time.perf_counter() - started))
    return best


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    suites = ("transformers", "peers", "levels", "gossip", "alone")
    parser.add_argument("--suite", choices=suites, default="transformers")
    parser.add_argument("--shape", choices=SHAPES, default="20m")
    parser.add_argument("--precision", choices=("auto", "fp32", "bf16"), default="auto")
    parser.add_argument("--steps", type=int, default=6, help="measured steps for each contender")
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--only", default="", help="a pattern that the peers' names must contain")
    parser.add_argument("--at-once", type=int, default=7, help="contenders in memory together")
    parser.add_argument("--no-compile", action="store_true", help="leave out all that compiles")
    options = parser.parse_args()

    device = pick_device()
    dtype = pick_dtype(device, options.precision)
    sizes, seq_len, *batch_sizes = SHAPES[options.shape]
    shape = dict(zip(SHAPE_KEYS, sizes, strict=True))
    fewest = 16 if options.suite == "gossip" else 1  # Two sequences for each worker.
    batch_size = options.batch_size or max(fewest, batch_sizes[device.type == "cuda"])
    precision = "bf16" if dtype == torch.bfloat16 else "fp32"
    common = {
        "trainer": "treadle",
        "shape": shape,
        "seq_len": seq_len,
        "batch_size": batch_size,
        "micro_batch_size": batch_size,
        "precision": precision,
        "compile": not options.no_compile,
        "overrides": [],
    }
    jobs = {
        name: common | changes
        for name, changes in contenders(options.suite, batch_size).items()
        if (name.startswith("treadle") or re.search(options.only, name))
        and not (options.no_compile and changes.get("compile"))
    }

    # Not all fit in memory at once, so they race in heats, and treadle is in every heat.
    ours, *others = jobs
    rows, rate = [], best_matrix_rate(device, dtype)
    for start in range(0, len(others), options.at_once - 1):
        heat = {name: jobs[name] for name in [ours, *others[start : start + options.at_once - 1]]}
        measured = race(heat, options.steps)
        pace = statistics.median(measured[ours][0])
        rows += [(name, *figures, pace) for name, figures in measured.items()]

    model = Model(**shape).shape()
    # Causal attention needs half the square, and only that half is counted here.
    operations = (model.flops_per_token(0) + model.flops_per_token(seq_len)) / 2
    rate, tokens = max(rate, best_matrix_rate(device, dtype)), batch_size * seq_len
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else processor_name()
    print(
        f"{model.parameters:,} parameters, {batch_size} x {seq_len} tokens, {precision}, "
        f"{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}, "
        f"best matrix rate {rate / 1e9:,.0f} GFLOP/s\n"
    )
    print("| Trainer | Tokens/s (range) | treadle / this | Peak GiB | Of the matrix rate |")
    print("|---|---|---|---|---|")
    for name, seconds, peak, pace in rows:
        median = statistics.median(seconds)
        spread = f"{tokens / max(seconds):,.0f} to {tokens / min(seconds):,.0f}"
        print(
            f"| {name} | {tokens / median:,.0f} ({spread}) | {median / pace:.2f} | "
            f"{peak / 2**30:.2f} | {tokens / median * operations / rate:.0%} |"
        )


if __name__ == "__main__":
    main()
