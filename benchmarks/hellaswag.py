"""HellaSwag in treadle and in lm-eval: the same rows, model, precision and threads.

    python benchmarks/hellaswag.py hellaswag.jsonl

The rows are cut into parts, on which the two take turns, so that both meet the same machine. The
times cover reading, tokenizing and scoring. Loading the model is timed apart.
"""

import argparse
import json
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import lm_eval
import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from treadle.evals.evaluate import evaluate
from treadle.inference.loading import load

METRICS = ("acc", "acc_norm")


@contextmanager
def timed(totals, name):
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    totals[f"{name}_seconds"] += time.perf_counter() - wall
    totals[f"{name}_cpu_seconds"] += time.process_time() - cpu


def run_treadle(model, rows):
    out = rows.with_name("examples.jsonl")
    evaluate(model, [{"name": "hellaswag", "path": rows}], per_example=out)
    return [json.loads(line) for line in out.read_text().splitlines()]


def run_lm_eval(model, rows):
    """lm-eval's own definition of the task, reading a local file."""
    definition = {
        "include": str(Path(lm_eval.__file__).parent / "tasks/hellaswag/hellaswag.yaml"),
        "task": "local_hellaswag",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"validation": str(rows)}, "cache_dir": str(rows.parent)},
        "training_split": None,
    }
    rows.with_name("task.yaml").write_text(json.dumps(definition))
    manager = TaskManager(include_path=rows.parent, include_defaults=False)
    outcome = lm_eval.simple_evaluate(model, tasks=["local_hellaswag"], task_manager=manager)
    return [
        sample | {"log_probabilities": [answer[0] for answer in sample["filtered_resps"]]}
        for sample in sorted(outcome["samples"]["local_hellaswag"], key=lambda s: s["doc_id"])
    ]


def compare(file, model, *, precision="fp32", parts=5, batch_size=8, limit=None):
    lines = Path(file).read_text().splitlines(keepends=True)[:limit]
    totals = {"treadle": Counter(), "lm_eval": Counter()}
    dtype = {"fp32": "float32", "bf16": "bfloat16"}[precision]
    with timed(totals["treadle"], "load"):
        ours = load(model, "cpu", precision)
    with timed(totals["lm_eval"], "load"):
        theirs = HFLM(str(model), device="cpu", dtype=dtype, batch_size=batch_size)
    contenders = [("treadle", run_treadle, ours), ("lm_eval", run_lm_eval, theirs)]
    examples = {"treadle": [], "lm_eval": []}
    for part in range(parts):
        with tempfile.TemporaryDirectory() as folder:
            rows = Path(folder) / "rows.jsonl"
            rows.write_text("".join(lines[part::parts]))
            for name, run, loaded in contenders:
                with timed(totals[name], "score"):
                    examples[name] += run(loaded, rows)
        contenders.reverse()
    pairs = list(zip(examples["treadle"], examples["lm_eval"], strict=True))
    return {
        "count": len(lines),
        "precision": precision,
        "threads": torch.get_num_threads(),
        **{
            name: {metric: int(sum(row[metric] for row in rows)) for metric in METRICS}
            | {key: round(seconds, 1) for key, seconds in totals[name].items()}
            for name, rows in examples.items()
        },
        "examples_judged_differently": sum(any(a[m] != b[m] for m in METRICS) for a, b in pairs),
        "largest_log_probability_difference": max(
            abs(one - other)
            for a, b in pairs
            for one, other in zip(a["log_probabilities"], b["log_probabilities"], strict=True)
        ),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", help="HellaSwag rows, as JSON Lines")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--parts", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=8, help="lm-eval's")
    parser.add_argument("--limit", type=int)
    with redirect_stdout(sys.stderr):
        result = compare(**vars(parser.parse_args()))
    print(json.dumps(result, indent=2))
    ours, theirs = result["treadle"], result["lm_eval"]
    agree = all(abs(ours[metric] - theirs[metric]) <= 1 for metric in METRICS)
    return 0 if agree and ours["score_seconds"] <= theirs["score_seconds"] else 1


if __name__ == "__main__":
    sys.exit(main())
