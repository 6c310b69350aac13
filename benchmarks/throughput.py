"""Tokens per second and peak memory of treadle and its peers, on a CPU or a node's GPUs.

    python benchmarks/throughput.py                   every peer, then the fastest on other shapes
    python benchmarks/throughput.py --quick           two minutes, for tuning
    python benchmarks/throughput.py --suite levels    17-level weights against float
    python benchmarks/throughput.py --suite gossip    eight packed workers against one

Each step includes clipping and AdamW. `make peers` installs litgpt and torchtitan.
"""

import argparse
import itertools
import re
import sys
import time
from dataclasses import replace

import torch
from contenders import PEERS, is_installed
from heats import race
from matrix_rate import MatrixRate
from room import Room

from treadle.devices.choice import pick_device, pick_dtype
from treadle.kernels.trials import fp32_products_are_faster, processor_name
from treadle.recipe.model import Model

SHAPE_KEYS = ("width", "layers", "heads", "kv_heads", "ffn", "vocab_size", "tie_embeddings")
SHAPES = {  # The shape, the sequence length, and each device's sequences on a CPU and on a GPU.
    "20m": ((320, 8, 5, 5, 896, 32000, True), 1024, 4, 64),
    "smollm2": ((576, 30, 9, 3, 1536, 49152, True), 512, 2, 64),
    "proxy": ((128, 2, 2, 2, 384, 2048, True), 256, 16, 256),
    "tiny": ((32, 1, 2, 2, 64, 320, True), 32, 8, 8),
    "1b": ((1792, 24, 28, 28, 5120, 50304, False), 2048, 1, 4),
    "8b": ((4096, 32, 32, 8, 14336, 128256, False), 4096, 1, 1),
    "lora-tiny": ((32, 1, 2, 2, 64, 320, True), 32, 8, 8),
    "lora-8b": ((4096, 32, 32, 8, 14336, 128256, False), 2048, 1, 1),
}
LORA_RANK = 16  # On every matrix of the blocks, all of which are recomputed. Nothing is compiled.
FEATURES = {"levels": "quantize.levels=17", "gossip": "gossip.workers=8"}
GPUS_FOR_8B = 8


def name_of(job):
    if job["trainer"] == "treadle":
        return ", ".join(["treadle", *job["overrides"]])
    return f"{job['trainer']}, {'compiled' if job['compile'] else 'eager'}"


def rivals(ours, options, pattern):
    if options.suite in FEATURES:
        return [ours | {"overrides": [FEATURES[options.suite]]}]
    whole = ours["micro_batch_size"]
    splits = [1] if options.quick else [1, *options.splits]
    sizes = sorted({max(1, whole // split) for split in splits}, reverse=True)
    modes = (False,) if options.quick or not ours["compile"] else (False, True)
    trainers = ["transformers"] if ours["lora_rank"] else filter(is_installed, PEERS)
    peers = [
        ours | {"trainer": trainer, "compile": compiled, "micro_batch_size": size}
        for size, trainer, compiled in itertools.product(sizes, trainers, modes)
    ]
    chosen = [job for job in peers if re.search(pattern, name_of(job))]
    return [ours | {"micro_batch_size": size} for size in sizes[1:]] + chosen


def measure(shape_name, options, pattern, rate):
    device, dtype = rate.device, rate.dtype
    sizes, seq_len, *sequences = SHAPES[shape_name]
    fewest = 16 if options.suite == "gossip" else 1  # Two sequences for each worker.
    batch_size = options.batch_size or max(fewest, sequences[device.type == "cuda"] * options.nproc)
    shape = dict(zip(SHAPE_KEYS, sizes, strict=True))
    model, tokens = Model(**shape).shape(), batch_size * seq_len
    lora_rank = LORA_RANK if shape_name.startswith("lora") else 0
    ours = {
        "trainer": "treadle",
        "shape": shape,
        "parameters": model.parameters,
        "seq_len": seq_len,
        "batch_size": batch_size,
        "micro_batch_size": batch_size // options.nproc,
        "precision": "bf16" if dtype == torch.bfloat16 else "fp32",
        # So short a run would never compile by itself. On a CPU it fuses its blocks instead.
        "compile": not (options.no_compile or lora_rank) and (device.type == "cuda" or "auto"),
        "overrides": [],
        "lora_rank": lora_rank,
    }
    steps = options.steps or (50 if device.type == "cuda" else 30 if model.parameters < 5e6 else 3)
    room = Room(device, options.nproc)
    laps, heats = [], room.heats(ours, rivals(ours, options, pattern), options.at_once)
    for number, heat in enumerate(heats, 1):
        print(f"{time.strftime('%X')} {shape_name}, heat {number}/{len(heats)}", file=sys.stderr)
        laps += race(heat, steps, options.nproc, rate.sample_if_due, room)

    hardware = torch.cuda.get_device_name() if device.type == "cuda" else processor_name()
    print(
        f"\n{model.parameters:,} parameters, {batch_size} x {seq_len} tokens, {ours['precision']}, "
        f"{options.nproc} x {hardware}, {torch.get_num_threads()} threads, "
        f"torch {torch.__version__}, {rate.describe()}\n"
    )
    # Causal attention needs half the square, and only that half is counted here.
    operations = (model.flops_per_token(0) + model.flops_per_token(seq_len)) / 2
    if lora_rank:  # Recomputing costs what the weights' gradients would.
        print(f"LoRA of rank {lora_rank}, with every block recomputed.\n")
    print_table(pool_ours(laps, ours), tokens, operations / (rate.best * options.nproc))
    return laps


def pool_ours(laps, ours):
    """One lap for treadle, which ran in every heat."""
    own = [lap for lap in laps if lap.job == ours]
    seconds = [seconds for lap in own for seconds in lap.seconds]
    pooled = replace(own[0], seconds=seconds, peak_bytes=max(lap.peak_bytes for lap in own))
    return [replace(pooled, pace=pooled.median), *(lap for lap in laps if lap.job != ours)]


def print_table(laps, tokens, share_per_token):
    """Peers stand at their best micro-batch size, and the peaks of all sizes beside it."""
    sizes = sorted({lap.job["micro_batch_size"] for lap in laps}, reverse=True)
    rows = {}
    for lap in laps:
        name = name_of(lap.job) + ", tuned allocator" * lap.has_tuned_allocator
        rows.setdefault(name, []).append(lap)
    print(
        "| Trainer | Micro-batch | Tokens/s (range) | treadle / this | Of the matrix rate | "
        f"Peak GiB at micro-batch {', '.join(map(str, sizes))} |\n" + "|---" * 6 + "|"
    )
    for name, own in rows.items():
        lap = own[0] if name == "treadle" else min(own, key=lambda lap: lap.lag)
        peaks = {one.job["micro_batch_size"]: one.peak_bytes / 2**30 for one in own}
        speed, slowest, fastest = (
            tokens / seconds for seconds in (lap.median, max(lap.seconds), min(lap.seconds))
        )
        print(
            f"| {name} | {lap.job['micro_batch_size']} | "
            f"{speed:,.0f} ({slowest:,.0f} to {fastest:,.0f}) | {lap.lag:.2f} | "
            f"{speed * share_per_token:.0%} | {', '.join(f'{peaks[n]:.2f}' for n in sizes)} |",
            flush=True,
        )


def fastest_peer(laps):
    """A pattern for the peer that came closest as installed."""
    peers = [lap for lap in laps if lap.job["trainer"] != "treadle" and not lap.has_tuned_allocator]
    return name_of(min(peers, key=lambda lap: lap.lag).job)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--suite", choices=("peers", *FEATURES), default="peers")
    parser.add_argument("--quick", action="store_true", help="the 20M model; eager transformers")
    parser.add_argument("--shape", choices=SHAPES, nargs="+")
    parser.add_argument("--precision", choices=("auto", "fp32", "bf16"), default="auto")
    parser.add_argument("--nproc", type=int, default=1, help="devices; peers shard with FSDP2")
    parser.add_argument("--steps", type=int, help="measured steps for each contender")
    parser.add_argument("--batch-size", type=int)
    parser.add_argument(
        "--splits", type=int, nargs="*", default=[2, 4], help="also try so many micro-batches"
    )
    parser.add_argument("--only", default="", help="a pattern that the peers' names must contain")
    parser.add_argument("--at-once", type=int, help="contenders in memory together")
    parser.add_argument("--no-compile", action="store_true", help="leave out all that compiles")
    options = parser.parse_args()

    device = pick_device()
    dtype = pick_dtype(device, options.precision)
    if (device.type, options.precision, dtype) == ("cpu", "auto", torch.bfloat16):
        dtype = torch.float32 if fp32_products_are_faster() else dtype  # As treadle would choose.
    shapes = ["20m"]
    if options.suite == "peers" and not options.quick:
        shapes += ["smollm2", "proxy"]
        shapes += ["1b", *["8b"] * (options.nproc >= GPUS_FOR_8B)] if device.type == "cuda" else []
        if absent := [peer for peer in PEERS if not is_installed(peer)]:
            print(f"Left out: {', '.join(absent)}. `make peers` installs them.")
    first, *later = options.shape or shapes
    pattern = options.only or ("transformers" if options.quick else "")
    rate = MatrixRate(device, dtype)
    laps = measure(first, options, pattern, rate)
    for shape in later:
        measure(shape, options, options.suite == "peers" and fastest_peer(laps), rate)


if __name__ == "__main__":
    main()
