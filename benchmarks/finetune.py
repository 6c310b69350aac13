"""One epoch over the same questions: `treadle finetune` against TRL's SFTTrainer.

    python benchmarks/finetune.py gsm8k/train.jsonl

FILE is JSON Lines with `question` and `answer`. Every contender runs in a process of its own, with
the same model, precision, batch of 8 and AdamW, a loss on the answers only, and no validation.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

BATCH_SIZE = 8
RATE = 2e-5
TRL_SETTINGS = {
    "trl": {},
    # TRL counts packed sequences. Two of 1,024 tokens hold about nine GSM8K examples.
    "trl-packing": {"packing": True, "per_device_train_batch_size": 2},
    "trl-no-recompute": {"gradient_checkpointing": False},
}
CONTENDERS = ["treadle", *TRL_SETTINGS]


class Clock:
    """From the start of training to the end of the last step, so without loading or saving."""

    def start(self):
        self.wall, self.cpu = time.perf_counter(), time.process_time()

    def step(self, number):
        self.figures = {
            "steps": number,
            "step_seconds": time.perf_counter() - self.wall,
            "step_cpu_seconds": time.process_time() - self.cpu,
        }


def train_with_treadle(options, out, clock):
    from treadle.planning.finetune import finetune_recipe
    from treadle.training.hooks.base import Hook
    from treadle.training.run import train

    class Timing(Hook):
        def on_start(self, run):
            clock.start()

        def on_step(self, report):
            clock.step(report.step)

    overrides = {
        "train.epochs": 1,
        "train.batch_size": BATCH_SIZE,
        "train.precision": options.precision,
        "optimizer.lr": RATE,
        "data.validation_fraction": 0,
        "data.cache_dir": str(out / "cache"),
    }
    recipe = finetune_recipe(options.model, options.file, overrides, {"limit": options.examples})
    train(recipe, out / "run", hooks=[Timing()])


def train_with_trl(options, out, clock):
    import torch
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer

    class Timing(TrainerCallback):
        def on_train_begin(self, *_, **__):
            clock.start()

        def on_step_end(self, args, state, control, **_):
            clock.step(state.global_step)

    with Path(options.file).open(encoding="utf-8") as file:
        rows = [json.loads(line) for line in islice(file, options.examples)]
    chats = [
        {
            "prompt": [{"role": "user", "content": row["question"]}],
            "completion": [{"role": "assistant", "content": row["answer"]}],
        }
        for row in rows
    ]
    config = SFTConfig(
        output_dir=str(out),
        num_train_epochs=1,
        learning_rate=RATE,
        bf16=options.precision == "bf16",
        use_cpu=not torch.cuda.is_available(),
        report_to="none",
        **{"per_device_train_batch_size": BATCH_SIZE} | TRL_SETTINGS[options.contender],
    )
    trainer = SFTTrainer(
        options.model, config, train_dataset=Dataset.from_list(chats), callbacks=[Timing()]
    )
    if {parameter.dtype for parameter in trainer.model.parameters()} != {torch.float32}:
        sys.exit("TRL did not keep the weights in fp32 as treadle does, so the two would differ.")
    trainer.train()
    if options.keep:
        trainer.save_model(str(out / "run/model"))


def run_contender(options):
    train = train_with_treadle if options.contender == "treadle" else train_with_trl
    clock = Clock()
    with tempfile.TemporaryDirectory() as scratch:
        train(options, options.keep / options.contender if options.keep else Path(scratch), clock)
    usage = resource.getrusage(resource.RUSAGE_SELF)
    peak_gib = usage.ru_maxrss / (1 << (30 if sys.platform == "darwin" else 20))
    cpu_seconds = usage.ru_utime + usage.ru_stime
    print("\n" + json.dumps(clock.figures | {"cpu_seconds": cpu_seconds, "peak_gib": peak_gib}))


def measure(name, precision):
    began = time.perf_counter()
    output = subprocess.check_output(
        [sys.executable, *sys.argv, "--contender", name, "--precision", precision],
        env=os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"},
        text=True,
    )
    figures = json.loads(output.splitlines()[-1]) | {"wall_seconds": time.perf_counter() - began}
    print(name, figures, file=sys.stderr)
    return figures


def native_precision():
    import torch

    from treadle.devices.choice import pick_device, pick_dtype

    return "bf16" if pick_dtype(pick_device(), "auto") == torch.bfloat16 else "fp32"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--examples", type=int, default=200)
    parser.add_argument("--precision", choices=["bf16", "fp32"], help="bf16 if the hardware has it")
    parser.add_argument("--keep", type=Path, help="a new folder for CONTENDER/run/model")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--contender", choices=CONTENDERS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contender:
        run_contender(options)
        return
    if options.keep and (options.keep.exists() or options.repeats > 1):
        parser.error("--keep takes a new folder and one repeat, or treadle would resume its run")
    precision = options.precision or native_precision()
    print(f"{options.examples} examples in {precision}")
    rounds = [{n: measure(n, precision) for n in options.only} for _ in range(options.repeats)]
    medians = {
        name: {key: statistics.median(one[name][key] for one in rounds) for key in figures}
        for name, figures in rounds[0].items()
    }
    for name, figures in medians.items():
        print(f"{name:18}", ", ".join(f"{key} {value:.4g}" for key, value in figures.items()))
    for name in medians.keys() - {"treadle"} if "treadle" in medians else ():
        ratios = (
            f"{key} {medians['treadle'][key] / medians[name][key]:.2f}"
            for key in ("step_seconds", "step_cpu_seconds", "wall_seconds", "cpu_seconds")
        )
        print(f"treadle / {name}:", ", ".join(ratios))


if __name__ == "__main__":
    main()
