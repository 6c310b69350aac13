"""Mixtures of experts on a CPU.

    python benchmarks/experts.py speed            a training step, against transformers
    python benchmarks/experts.py loss FILE...     against a dense model of the same active size

A step includes clipping and AdamW. Each contender of `speed` runs in a process of its own.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch

import treadle
from treadle.recipe.model import Model

SEQ_LEN, BATCH_SIZE, UNTIMED_STEPS = 512, 4, 2
SHAPE = {"width": 512, "layers": 4, "heads": 8, "kv_heads": 2, "ffn": 256, "vocab_size": 8192}
SHAPE |= {"experts": {"count": 32, "active": 4}, "qk_norm": True}
SMALL = {"width": 128, "layers": 4, "heads": 4}
RIVALS = {"dense": {"ffn": 384}, "experts": {"ffn": 192, "experts": {"count": 8, "active": 2}}}


def random_tokens(steps):
    size = (steps + 1, BATCH_SIZE, SEQ_LEN)
    return np.random.default_rng(0).integers(SHAPE["vocab_size"], size=size)


def treadle_steps(precision, steps):
    """When each step ended."""
    ends = []

    class Timing(treadle.Hook):
        def on_step(self, report):
            ends.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as scratch:
        np.save(Path(scratch, "tokens.npy"), random_tokens(steps).ravel().astype(np.uint32))
        sources = {"sources": {"random": "tokens.npy"}, "validation_fraction": 0}
        recipe = {
            "model": SHAPE,
            "data": {"seq_len": SEQ_LEN, **sources},
            "train": {"steps": steps, "batch_size": BATCH_SIZE, "precision": precision},
            "optimizer": {"name": "adamw", "lr": 1e-4},
            "logging": {"samples": 0, "report": False},
        }
        recipe = treadle.Recipe.from_dict(recipe, folder=Path(scratch))
        treadle.train(recipe, Path(scratch, "run"), hooks=[Timing()])
    return ends


def transformers_steps(precision, steps, implementation):
    import transformers

    from treadle.architecture.families import family_of

    shape = Model(**SHAPE).shape()
    settings = family_of(shape).config(shape, {"max_position_embeddings": SEQ_LEN})
    config = transformers.AutoConfig.for_model(**settings, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(
        config, experts_implementation=implementation
    )
    optimizer, ends = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True), []
    for tokens in torch.from_numpy(random_tokens(steps))[:steps]:
        with torch.autocast("cpu", enabled=precision == "bf16"):
            loss = model(input_ids=tokens, labels=tokens, output_router_logits=True).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        ends.append(time.perf_counter())
    return ends


def speed(options):
    contenders = {"treadle": (treadle_steps,)}
    contenders |= {
        f"transformers, {way}": (transformers_steps, way) for way in ("grouped_mm", "eager")
    }
    rates = {}
    for name, (run, *others) in contenders.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            steps = UNTIMED_STEPS + options.steps
            ends = pool.submit(run, options.precision, steps, *others).result()
        seconds = statistics.median(b - a for a, b in pairwise(ends[UNTIMED_STEPS - 1 :]))
        rates[name] = BATCH_SIZE * SEQ_LEN / seconds
    for name, rate in rates.items():
        print(f"{name:<26} {rate:,.0f} tokens/s, treadle / this {rates['treadle'] / rate:.2f}")


def loss(options):
    """One epoch over the files' bytes, with the defaults and a constant momentum."""
    sources = {file.stem: str(file.resolve()) for file in options.files}
    for seed in range(options.seeds):
        for name, sizes in RIVALS.items():
            recipe = {
                "seed": seed,
                "model": SMALL | sizes,
                "tokenizer": "bytes",
                "data": {"seq_len": 128, "sources": sources, "validation_fraction": 0.05},
                "train": {"epochs": 1, "batch_size": 16},
                "optimizer": {"momentum": 0.9},
                "logging": {"samples": 0, "report": False},
            }
            with tempfile.TemporaryDirectory() as scratch:
                result = treadle.train(treadle.Recipe.from_dict(recipe), Path(scratch, "run"))
            print(f"seed {seed}, {name}: {result.val_loss:.4f} after {result.tokens:,} tokens")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    of_speed, of_loss = commands.add_parser("speed"), commands.add_parser("loss")
    of_speed.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    of_speed.add_argument("--steps", type=int, default=6)
    of_speed.set_defaults(run=speed)
    of_loss.add_argument("files", type=Path, nargs="+")
    of_loss.add_argument("--seeds", type=int, default=2)
    of_loss.set_defaults(run=loss)
    arguments = parser.parse_args()
    arguments.run(arguments)
