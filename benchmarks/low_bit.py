"""What few-level weights cost in validation loss, trained with them or rounded to them afterwards.

All runs read the demo's text, with the same budget. A repeated command reuses finished runs.
"""

import argparse
import statistics
from pathlib import Path

import treadle
from treadle.cli.demo_run import prepare_demo

SETTINGS = {
    "model": {"width": 256, "layers": 2, "heads": 4, "ffn": 768},
    "optimizer.momentum": 0.95,
    "train.steps": 400,
    "train.compile": False,
    "eval.every": 1000,
    "logging": {"every": 100, "samples": 0, "report": False},
}
TRAINED = {
    "float": None,
    "17 levels": {"levels": 17},
    "ternary": {"levels": 3},
}
OTHER_RULES = {
    "17 levels, step factor 0.5": {"levels": 17, "step_factor": 0.5},
    "17 levels, a scale for each row": {"levels": 17, "scales": "row"},
}


def measure(out, seeds=(1, 2, 3), other_rules=False, overrides=None):
    """The results of each kind of run, and the bits per byte of `gzip -9`."""
    demo = prepare_demo(out, SETTINGS | (overrides or {}))
    results = {}

    def run(name, seed, changes):
        recipe = demo.recipe.with_overrides({"seed": seed} | changes)
        results.setdefault(name, []).append(treadle.train(recipe, out / f"{name}, seed {seed}"))

    for seed in seeds:
        for name, quantize in (TRAINED | (OTHER_RULES if other_rules else {})).items():
            run(name, seed, {"quantize": quantize})
        for name in ("17 levels", "ternary"):  # One step at a rate of 0 only rounds.
            start = {"model.from": str(out / f"float, seed {seed}"), "optimizer.lr": 0}
            run(
                f"float, rounded to {name}",
                seed,
                start | {"quantize": TRAINED[name], "train.steps": 1},
            )
    return results, demo.gzip_bits_per_byte


def mean_loss(results):
    return statistics.mean(result.val_loss for result in results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/low-bit"))
    parser.add_argument("--other-rules", action="store_true", help="also try other 17-level rules")
    options = parser.parse_args()
    results, gzip = measure(options.out.absolute(), other_rules=options.other_rules)
    print("| Weights | Validation loss | Against float | Bits per byte |\n|---|---|---|---|")
    for name, runs in results.items():
        spread = statistics.stdev(run.val_loss for run in runs)
        excess = mean_loss(runs) / mean_loss(results["float"]) - 1
        bits = statistics.mean(run.val_bits_per_byte for run in runs)
        print(f"| {name} | {mean_loss(runs):.4f} ± {spread:.4f} | {excess:+.2%} | {bits:.3f} |")
    print(f"| `gzip -9` | | | {gzip:.3f} |")


if __name__ == "__main__":
    main()
