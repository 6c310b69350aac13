"""The time of one step of DPO, distillation or GRPO: treadle against TRL at its fastest settings.

    python benchmarks/post_training.py dpo gsm8k/train.jsonl

FILE is JSON Lines with `question` and `answer`. Every step takes its first few rows, and a rejected
answer is that of the next row. Each contender runs in a process of its own, with fp32 weights,
AdamW, and a copy of the model in the run's precision as the reference or teacher. TRL does without
activation checkpointing. The first step is not counted.

GRPO's step includes writing 8 answers of up to 32 tokens to each prompt. Its reward is random, so
that no group is tied, which would save treadle its passes. It has no reference.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import islice, pairwise
from pathlib import Path

RATE = 1e-6
GROUP_SIZE, MAX_TOKENS = 8, 32


class Clock:
    def __init__(self, steps):
        self.steps, self.ends = steps, []

    def step(self):
        """Ends the process after the last step, so that nothing is saved."""
        import torch

        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())
        if len(self.ends) > self.steps:
            seconds = statistics.median(end - start for start, end in pairwise(self.ends))
            print(f"\n{seconds}", flush=True)
            os._exit(0)


def read_rows(options):
    with Path(options.file).open(encoding="utf-8") as file:
        rows = [json.loads(line) for line in islice(file, options.batch_size + 1)]
    for row, following in pairwise(rows):
        prompt = [{"role": "user", "content": row["question"]}]
        chosen, rejected = (
            [{"role": "assistant", "content": r["answer"]}] for r in (row, following)
        )
        if options.method == "dpo":
            yield {"prompt": prompt, "chosen": chosen, "rejected": rejected}
        elif options.method == "grpo":
            yield {"prompt": prompt}
        else:
            yield {"messages": prompt + chosen}


def train_with_treadle(options, clock):
    import treadle
    from treadle.planning.finetune import finetune_recipe

    class Timing(treadle.Hook):
        def on_step(self, report):
            clock.step()

    @treadle.offer("random")
    class Random(treadle.Reward):
        def score(self, attempt):
            return random.random()

    file = options.scratch / "rows.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in read_rows(options)), "utf-8")
    overrides = {
        "train.steps": 100,
        "train.batch_size": options.batch_size,
        "train.precision": options.precision,
        "optimizer.lr": RATE,
        "data.validation_fraction": 0,
    }
    if options.method == "distill":
        overrides["objective.teacher"] = options.model
    if options.method == "grpo":
        overrides["objective.rewards"] = "random"
        overrides |= {"objective.group_size": GROUP_SIZE, "objective.max_tokens": MAX_TOKENS}
    recipe = finetune_recipe(options.model, str(file), overrides)
    treadle.train(recipe, options.scratch / "run", hooks=[Timing()])


def train_with_trl(options, clock):
    import torch
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

    class Timing(TrainerCallback):
        def on_step_end(self, *_, **__):
            clock.step()

    is_bf16 = options.precision == "bf16"
    model, second = (
        AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
        for dtype in (torch.float32, torch.bfloat16 if is_bf16 else torch.float32)
    )
    micro_batch = options.trl_micro_batch or options.batch_size
    settings = {
        "output_dir": str(options.scratch),
        "max_steps": 100,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": options.batch_size // micro_batch,
        "learning_rate": RATE,
        "bf16": is_bf16,
        "activation_checkpointing": False,
        "use_cpu": not torch.cuda.is_available(),
        "report_to": "none",
    }
    if options.method == "dpo":
        from trl import DPOConfig, DPOTrainer

        trainer, config = DPOTrainer, DPOConfig(**settings)
    elif options.method == "grpo":
        from trl import GRPOConfig, GRPOTrainer

        def second(completions, **_):  # Its second argument is the reward.
            return [random.random() for _ in completions]

        settings["per_device_train_batch_size"] *= GROUP_SIZE
        sizes = {"num_generations": GROUP_SIZE, "max_completion_length": MAX_TOKENS}
        trainer, config = GRPOTrainer, GRPOConfig(**settings, **sizes)
    else:  # Its DistillationTrainer takes only the student's own answers.
        from trl.experimental.gkd import GKDConfig, GKDTrainer

        trainer, config = GKDTrainer, GKDConfig(**settings, lmbda=0.0, beta=0.0, temperature=1.0)
    trainer(
        model,
        second,
        config,
        train_dataset=Dataset.from_list(list(read_rows(options))),
        processing_class=AutoTokenizer.from_pretrained(options.model),
        callbacks=[Timing()],
    ).train()


def measure(contender):
    with tempfile.TemporaryDirectory() as scratch:
        output = subprocess.check_output(
            [sys.executable, *sys.argv, "--contender", contender, "--scratch", scratch],
            env=os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"},
            text=True,
        )
    return float(output.splitlines()[-1])


def main():
    contenders = {"treadle": train_with_treadle, "trl": train_with_trl}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("method", choices=["dpo", "distill", "grpo"])
    parser.add_argument("file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batch-size", type=int, default=4, help="pairs, examples or prompts")
    parser.add_argument("--trl-micro-batch", type=int, help="a smaller one has less padding")
    parser.add_argument("--steps", type=int, default=3, help="that are timed")
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--contender", choices=contenders, help=argparse.SUPPRESS)
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contender:
        contenders[options.contender](options, Clock(options.steps))
        return
    ours, theirs = map(measure, contenders)
    print(
        f"{options.method} in {options.precision}, seconds a step: treadle {ours:.2f}, "
        f"TRL {theirs:.2f}. treadle has {theirs / ours:.2f} times TRL's speed."
    )


if __name__ == "__main__":
    main()
