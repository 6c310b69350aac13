"""A project whose files leave the defaults open, as the first edition left it: stopped or finished.

Only that edition can write it: `PYTHONPATH=ITS_SRC:tests python -m support.stored_sparse`.
"""

import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from support.paths import ROOT
from support.questions import sums, write_csv
from support.runs import metrics
from support.tiny import write_corpus

ARCHIVE = ROOT / "tests/product/stored/sparse/01.tar.xz"
_QUICK = ["train.precision=fp32", "logging.samples=0", "logging.report=false", "logging.every=1"]
_FINETUNE = ["finetune", "./base", "sums.csv", "train.steps=6", *_QUICK]
_FROM_BASE = ["train", "run.yaml", "model.from=./base"]
RUNS = {
    "muon": ["train", "run.yaml"],
    "adamw": ["train", "run.yaml", "optimizer.name=adamw", "optimizer.momentum=0.9"],
    "best": ["train", "run.yaml", "train.final_model=best", "eval.every=2", "eval.max_rows=2"],
    "continued": [*_FROM_BASE, "data.validation=target.jsonl", "data.validation.weight=1"],
    "carried": [*_FROM_BASE, "model.carry={optimizer: true, data: true}", "optimizer.name=muon"],
    "questions": _FINETUNE,
    "lora": [*_FINETUNE, "lora.rank=2"],
}
FINISHED = {"base": ["train", "run.yaml", "seed=1"], "tuned": [*_FINETUNE, "train.steps=2"]}
CAMPAIGN = ["campaign", "run", "campaign.yaml"]
SEARCH = ["mix", "search", "search.yaml"]


def _write_files():
    for name, documents in {"text": 40, "raw": 20, "target": 10}.items():
        write_corpus(Path(f"{name}.jsonl"), documents, seed=documents)
    write_csv(Path("sums.csv"), sums(30))
    recipe = {
        "model": {"width": 4, "layers": 1, "ffn": 4},
        "data": {"seq_len": 96, "sources": {"text": "text.jsonl", "raw": "raw.jsonl"}},
        "train": {"steps": 6, "batch_size": 2, "precision": "fp32"},
        "checkpoint": {"keep": 1},
        "logging": {"every": 1, "samples": 0, "report": False},
    }
    proxy = recipe | {"model": {"width": 2, "layers": 1, "ffn": 4}}
    shared = {"recipe": proxy, "jobs": 1, "disk": {"reserve_gib": 0}}
    grid = {"grid": {"optimizer.name": ["adamw", "muon"]}, "horizons": {"steps": [30, 40]}}
    search = {"targets": {"target": "target.jsonl"}, "budget": 4000, "rounds": [5]}
    files = {
        "run": recipe,
        "campaign": shared | grid,
        "search": shared | search | {"confirm": {"seeds": [1, 2]}},
    }
    for name, values in files.items():
        Path(f"{name}.yaml").write_text(json.dumps(values))


def _stop_within_a_trial(command, out, after):
    process = subprocess.Popen([sys.executable, "-m", "treadle", *command, "--out", out])
    while len(list(Path(out).glob("runs/*/metrics.jsonl"))) <= after:
        assert process.poll() is None
        time.sleep(0.001)
    process.send_signal(signal.SIGTERM)
    assert process.wait() == 75


def _make():
    from support.stored import run_treadle

    _write_files()
    for name, command in FINISHED.items():
        run_treadle(*command, f"--out={name}")
    expected = {"runs": {}}
    for name, command in RUNS.items():
        run_treadle(*command, f"--out={name}", "--stop-at=3", code=75)
        result = run_treadle(*command, "--out=whole")
        expected["runs"][name] = {key: result[key] for key in ("val_loss", "model_step")} | {
            key: metrics(Path("whole"), key) for key in ("loss", "lr")
        }
        shutil.rmtree("whole")
    for name, command, after in (("campaign", CAMPAIGN, 1), ("search", SEARCH, 2)):
        _stop_within_a_trial(command, name, after)
        summary = run_treadle(*command, "--out=whole")
        receipts = (json.loads(path.read_text()) for path in Path("whole/receipts").iterdir())
        expected[name] = {one["name"]: one["val_loss"] for one in receipts}
        expected["best"] = summary.get("best")
        shutil.rmtree("whole")
    return expected


if __name__ == "__main__":
    from support.stored import write_archive

    write_archive(ARCHIVE, _make)
