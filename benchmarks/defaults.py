"""The default optimizer, initialisation and schedule against others, on the demo's text and model.

    python benchmarks/defaults.py choices    one change at a time, at the same number of steps
    python benchmarks/defaults.py race       the time to the loss of AdamW at its best rate

Muon has a constant momentum here.
A repeated command reuses the finished runs that it does not time.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import treadle
from treadle.cli.demo_run import prepare_demo
from treadle.files import json_sha256

SEEDS = (1, 2, 3)
BASELINE_STEPS = 600
DEFAULT_STEPS = 350
ADAMW_RATES = (1.5e-3, 3e-3, 6e-3, 1.2e-2)
CHOICES = {
    "The defaults": {},
    "Half the rate": {"optimizer.lr": 4.4e-3},
    "Twice the rate": {"optimizer.lr": 1.8e-2},
    "Momentum 0.85": {"optimizer.momentum": 0.85},
    "Momentum 0.95": {"optimizer.momentum": 0.95},
    "`mitchell` initialisation": {"model.init.name": "mitchell"},
    "`lingua` initialisation": {"model.init.name": "lingua"},
    "`wsd`, last 20%, `linear`": {"schedule.decay_fraction": 0.2, "schedule.decay_shape": "linear"},
    "`wsd`, last 40%, `linear`": {"schedule.decay_fraction": 0.4, "schedule.decay_shape": "linear"},
    "`cosine`": {"schedule.name": "cosine"},
    "`linear`": {"schedule.name": "linear"},
}


class Clock(treadle.Hook):
    seconds = 0.0

    def on_step(self, report):
        self.seconds += report.seconds


def default_recipe(out):
    values = prepare_demo(out).recipe.to_dict()
    shape = {key: values["model"][key] for key in ("width", "layers", "heads")}
    return treadle.Recipe.from_dict(
        {
            "seed": SEEDS[0],
            "model": shape,
            "tokenizer": values["tokenizer"],
            "data": values["data"],
            "train": {"steps": DEFAULT_STEPS, "batch_size": 16},
            "optimizer": {"momentum": 0.9},
            "eval": {"every": 10_000},
            "logging": {"every": 100, "samples": 0, "report": False},
        }
    )


def loss_of(recipe, out):
    return treadle.train(recipe, out / json_sha256(recipe.identity())[:12]).val_loss


def choices(recipe, out):
    print("| Recipe | Validation loss |\n|---|---|")
    for name, changes in CHOICES.items():
        print(f"| {name} | {loss_of(recipe.with_overrides(changes), out):.3f} |", flush=True)


def race(recipe, out):
    adamw = recipe.with_overrides({"optimizer.name": "adamw", "train.steps": BASELINE_STEPS})
    by_rate = {r: loss_of(adamw.with_overrides({"optimizer.lr": r}), out) for r in ADAMW_RATES}
    print("AdamW by rate:", ", ".join(f"{rate:g}: {loss:.3f}" for rate, loss in by_rate.items()))
    best = min(by_rate, key=by_rate.get)
    assert min(ADAMW_RATES) < best < max(ADAMW_RATES), "the best rate may lie outside the grid"
    rivals = {"AdamW": adamw.with_overrides({"optimizer.lr": best}), "The defaults": recipe}
    runs = {name: [] for name in rivals}
    for seed in SEEDS:
        for name, rival in rivals.items():
            with tempfile.TemporaryDirectory() as scratch:
                clock = Clock()
                result = treadle.train(rival.with_overrides({"seed": seed}), scratch, hooks=[clock])
            runs[name].append((result.val_loss, clock.seconds))
    print(
        "| Recipe | Steps | Validation loss by seed | Mean | Seconds by seed |\n" + "|---" * 5 + "|"
    )
    for name, own in runs.items():
        losses, seconds = zip(*own, strict=True)
        print(
            f"| {name} | {rivals[name].train.steps} | {', '.join(f'{x:.3f}' for x in losses)} | "
            f"{statistics.mean(losses):.3f} | {', '.join(f'{x:.1f}' for x in seconds)} |"
        )
    theirs, ours = (sum(seconds for _, seconds in own) for own in runs.values())
    target, reached = (statistics.mean(loss for loss, _ in own) for own in runs.values())
    verdict = "reached" if reached <= target else "did not reach"
    print(f"The defaults {verdict} AdamW's loss in {ours / theirs:.0%} of its time.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("study", choices=("choices", "race"))
    parser.add_argument("--out", type=Path, default=Path("runs/defaults"))
    options = parser.parse_args()
    out = options.out.absolute()
    {"choices": choices, "race": race}[options.study](default_recipe(out), out)


if __name__ == "__main__":
    main()
