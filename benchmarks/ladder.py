"""A real ladder and the run that it forecasts, on the source of Python's library and of PyTorch.

    python benchmarks/ladder.py forecast    writes the text, trains the ladder, and forecasts
    python benchmarks/ladder.py target      trains the target, and gives the forecast's error

A repeated command continues.
"""

import argparse
import importlib.util
import json
import sys
import sysconfig
import zlib
from pathlib import Path

import treadle
from treadle.cli.main import main as command
from treadle.data.train_tokenizer import train_tokenizer
from treadle.files import write_text

CHARACTERS = 24_000_000
LONGEST_FILE = 100_000  # Longer ones are mostly generated tables.
VOCABULARY = 512
LADDER = """\
recipe:
  defaults: 2
  model: {width: 112, layers: 3, heads: 7, ffn: 296}
  tokenizer: tokenizer
  data: {seq_len: 128, sources: {code: code.jsonl}, validation_fraction: 0.01}
  train: {tokens_per_parameter: 20, batch_size: 16, precision: fp32, compile: false}
  eval: {every: 1M}
  checkpoint: {every: 1M}
  logging: {every: 100, samples: 0, report: false}
widths: [24, 32, 40, 48, 56]
depth_exponent: 0
seeds: [1]
jobs: 1
"""


def source_files():
    """In an order that depends only on their names, so that any first part is a fair sample."""
    roots = {
        "python": Path(sysconfig.get_path("stdlib")),
        "torch": Path(importlib.util.find_spec("torch").origin).parent,
    }
    skipped = {"site-packages", "test", "tests", "encodings"}
    files = {}
    for name, root in roots.items():
        for folder in (entry for entry in root.iterdir() if entry.name not in skipped):
            for path in [folder] if folder.suffix == ".py" else folder.rglob("*.py"):
                inner = path.relative_to(root)
                if skipped.isdisjoint(inner.parts) and 0 < path.stat().st_size <= LONGEST_FILE:
                    files[f"{name}/{inner.as_posix()}"] = path
    return [files[name] for name in sorted(files, key=lambda n: (zlib.crc32(n.encode()), n))]


def prepare(out):
    if (out / "ladder.yaml").exists():
        return
    out.mkdir(parents=True, exist_ok=True)
    lines, size = [], 0
    for path in source_files():
        if size < CHARACTERS:
            text = path.read_text(encoding="utf-8", errors="replace")
            lines.append(json.dumps({"text": text}) + "\n")
            size += len(text)
    write_text(out / "code.jsonl", "".join(lines))
    texts = [str(out / "code.jsonl")]
    train_tokenizer(texts, VOCABULARY, out / "tokenizer", max_characters=CHARACTERS // 8)
    write_text(out / "ladder.yaml", LADDER)


def forecast(out):
    prepare(out)
    return command(["ladder", "run", str(out / "ladder.yaml"), "--out", str(out / "ladder")])


def target(out):
    expected = json.loads((out / "ladder" / "forecast.json").read_text())["forecast"]
    result = treadle.train(treadle.Recipe.load(out / "ladder" / "target.yaml"), out / "target")
    if result.status != "finished":
        return f"The target's run is {result.status}."
    print(
        f"Forecast {expected['loss']:.4f} ({expected['low']:.4f} to {expected['high']:.4f}), "
        f"measured {result.val_loss:.4f}: {expected['loss'] / result.val_loss - 1:+.2%}."
    )
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("step", choices=("forecast", "target"))
    parser.add_argument("--out", type=Path, default=Path("runs/ladder"))
    options = parser.parse_args()
    sys.exit({"forecast": forecast, "target": target}[options.step](options.out.absolute()))
