"""Small projects as each version of the stored formats wrote them.

After raising a format's version, add an archive: `PYTHONPATH=tests python -m support.stored`.
The older archives stay as they are.
"""

import contextlib
import io
import json
import os
import re
import shutil
import socket
import tarfile
from pathlib import Path

from support.paths import ROOT
from support.questions import sums, write_csv
from support.runs import metrics, train_on_ranks
from support.tiny import write_corpus
from treadle.campaign.trials import folder as campaign_folder
from treadle.checkpoint.manifest import CHECKPOINT_FORMAT
from treadle.cli.main import main
from treadle.data.order import stream
from treadle.data.tokens import manifest
from treadle.mixture import outputs
from treadle.planning.preflight import preflight
from treadle.recipe.schema import Recipe
from treadle.reports.scores import SCORES_FORMAT
from treadle.run_folder import RESULT_FORMAT

FOLDER = ROOT / "tests/product/stored"
ARCHIVES = sorted(FOLDER.glob("*.tar.xz"))
VERSIONS = {
    "checkpoint": CHECKPOINT_FORMAT,
    "result": RESULT_FORMAT,
    "scores": SCORES_FORMAT,
    "order": stream.ORDER_VERSION,
    "token files": manifest.FORMAT,
    "campaign": campaign_folder.FORMAT,
    "search": outputs.FORMAT,
}
LONGER_CAMPAIGN = ["campaign", "run", "campaign.yaml", "horizons.steps=[4,8]", "--out", "campaign"]

# Runs record absolute paths. Made here, they say nothing of the machine, and are always moved.
_PLACE = Path("/tmp/treadle-stored")
_RECIPE = {
    "model": {"width": 8, "layers": 1, "heads": 2, "kv_heads": 1, "ffn": 8, "vocab_size": 272},
    "tokenizer": "./tokenizer",
    "data": {
        "seq_len": 48,
        "validation_fraction": 0.1,
        "sources": {
            "tokens": {"path": "tokens", "weight": 2},
            "raw": {"path": "raw.jsonl", "weight": 1},
        },
    },
    "train": {"steps": 6, "batch_size": 4, "precision": "fp32", "device": "cpu", "compile": False},
    "optimizer": {"name": "adamw", "lr": 0.03},
    "schedule": {"name": "wsd", "warmup_steps": 1, "decay_fraction": 0.4},
    "checkpoint": {"keep": 1},
    "logging": {"every": 1, "samples": 0, "report": False},
}
_RUNS = {
    "plain": {},
    "sharded": {"optimizer.name": "muon", "data.document_masking": True},
    "gossip": {"gossip": {"workers": 2, "scheme": "atc"}},
    "levels": {"quantize.levels": 17},
    "lora": {"model.from": "./base", "lora.rank": 2, "data.sources": {"sums": "sums.csv"}},
}


def unpack(archive, folder):
    with tarfile.open(archive) as opened:
        opened.extractall(folder, filter="data")
    return folder


def run_treadle(*arguments, code=0):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main([*arguments, "--json"]) == code
    return json.loads(printed.getvalue())


def _write_recipe(name, changes):
    """With every default written out, since a later treadle may have others."""
    recipe = preflight(Recipe.from_dict(_RECIPE, changes)).recipe
    Path(f"{name}.yaml").write_text(re.sub(f"(?<!from: ){_PLACE}/", "./", recipe.to_yaml()))
    return recipe


def _make_data():
    for name, documents in {"text": 40, "raw": 20, "target": 10}.items():
        write_corpus(Path(f"{name}.jsonl"), documents, seed=documents)
    write_csv(Path("sums.csv"), sums(30))
    run_treadle("tokenizer", "text.jsonl", "--vocab-size=264", "--out=tokenizer")
    run_treadle("prepare", "text.jsonl", "--tokenizer=tokenizer", "--out=tokens")


def _make_runs():
    """Each is stopped halfway. Returns the losses of the same run without a stop."""
    _write_recipe("base", {"schedule": {"name": "constant"}, "eval.tasks": ["loss=target.jsonl"]})
    run_treadle("train", "base.yaml", "--out=base")
    losses = {}
    for name, changes in _RUNS.items():
        recipe = _write_recipe(name, changes)
        if name == "sharded":
            train_on_ranks(2, [(recipe.with_overrides(["parallel.shard=2"]), name, 3)])
        else:
            run_treadle("train", f"{name}.yaml", f"--out={name}", "--stop-at=3", code=75)
        run_treadle("train", f"{name}.yaml", "--out=whole")
        losses[name] = {key: metrics(Path("whole"), key) for key in ("loss", "val_loss")}
        shutil.rmtree("whole")
    return losses


def _make_campaign_and_search():
    _write_recipe(
        "proxy",
        {
            "model.width": 2,
            "model.heads": 1,
            "model.ffn": 4,
            "data.sources": {"tokens": "tokens", "raw": "raw.jsonl"},
        },
    )
    shared = {"recipe": "proxy.yaml", "jobs": 1, "disk": {"reserve_gib": 0}}
    grid = {"grid": {"optimizer.lr": [0.01, 0.03]}, "seeds": [1], "horizons": {"steps": [4]}}
    Path("campaign.yaml").write_text(json.dumps(shared | grid | {"policy": "full"}))
    search = {"targets": {"target": "target.jsonl"}, "budget": 4000, "rounds": [5], "seed": 0}
    search |= {"predictor": "ridge", "max_epochs": 4, "confirm": {"seeds": [1, 2]}}
    Path("search.yaml").write_text(json.dumps(shared | search))

    run_treadle("campaign", "run", "campaign.yaml", "--out=campaign")
    run_treadle(*LONGER_CAMPAIGN[:-1], "whole")
    winners = run_treadle("campaign", "status", "whole")["winners"]
    shutil.rmtree("whole")
    return {
        "winners": winners,
        "best": run_treadle("mix", "search", "search.yaml", "--out=search")["best"],
    }


def _pack(archive):
    for path in [*Path().glob("*/code"), *Path().rglob("*.log"), *Path().rglob("*.html")]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    for path in Path().rglob("attempts.json"):
        path.write_text(re.sub(r'"host": ".*"', '"host": "elsewhere"', path.read_text()))
    files = [path for path in Path().rglob("*") if path.is_file()]
    with tarfile.open(archive, "x:xz") as packed:
        for path in sorted(files, key=lambda path: (path.name, path)):  # Like next to like.
            content = path.read_bytes()
            for private in (f"{ROOT}/", f"{Path.home()}/", f'"{socket.gethostname()}"'):
                assert private.encode() not in content, f"{path} holds {private}"
            entry = tarfile.TarInfo(str(path))
            entry.size = len(content)
            packed.addfile(entry, io.BytesIO(content))


def write_archive(archive, make):
    """Pack what `make` writes into the working folder, and what it returns as `expected.json`."""
    _PLACE.mkdir()
    try:
        os.environ["TREADLE_CACHE"] = str(_PLACE / "cache")
        os.chdir(_PLACE)
        Path("expected.json").write_text(json.dumps(make()))
        shutil.rmtree("cache")
        _pack(archive)
    finally:
        shutil.rmtree(_PLACE)


def _make():
    _make_data()
    return {"versions": VERSIONS, "runs": _make_runs(), **_make_campaign_and_search()}


if __name__ == "__main__":
    write_archive(FOLDER / f"{len(ARCHIVES) + 1:02}.tar.xz", _make)
