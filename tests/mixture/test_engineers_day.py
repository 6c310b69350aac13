"""From a pile of documents, through clusters and a search, to a continued base model."""

import random
from pathlib import Path

import pytest

from support.awkward import FOLDER
from support.corpora import write_jsonl
from support.encoders import TOPICS, write_encoder
from treadle.run_folder import RunFolder

PROXY = """\
model: {width: 16, layers: 1, heads: 2, ffn: 32}
train: {steps: 20, batch_size: 8, precision: fp32}
optimizer: {lr: 0.02}
logging: {report: false, samples: 0}
"""
SEARCH = """\
recipe: proxy.yaml
targets: {sea: target.jsonl}
budget: 50K
rounds: [5, 2]
confirm: {seeds: [1, 2], overrides: {model.width: 32}}
jobs: 1
"""
WORDS_IN_A_DOCUMENT = {"sea": 20, "code": 60, "spam": 200}


def documents(topic, count, seed):
    rng = random.Random(seed)
    return [
        " ".join(rng.choices(TOPICS[topic], k=WORDS_IN_A_DOCUMENT[topic])) for _ in range(count)
    ]


def test_cluster_search_and_continue(cli, tmp_path, monkeypatch):
    home = tmp_path / FOLDER
    pile = [text for topic in TOPICS for text in documents(topic, 40, 0)]
    write_jsonl(home / "pile.jsonl", pile)
    write_jsonl(home / "target.jsonl", documents("sea", 20, 1))
    monkeypatch.chdir(home)
    monkeypatch.setenv("TREADLE_CACHE", "cache")
    encoder = write_encoder(tmp_path / "encoder")
    grouped = cli("mix", "cluster", "pile.jsonl", "--clusters", 3, "--model", encoder, "--out", "c")
    assert grouped.code == 0, grouped.err
    Path("proxy.yaml").write_text(PROXY + Path("c/sources.yaml").read_text() + "  seq_len: 32\n")
    Path("search.yaml").write_text(SEARCH)

    planned = cli("mix", "search", "search.yaml", "--dry-run", "--json").json
    token_files = {path: path.stat().st_mtime_ns for path in home.rglob("*.bin")}
    assert len(token_files) == 3 + 1
    found = cli("mix", "search", "search.yaml", "--out", "search", "--json").json
    assert {path: path.stat().st_mtime_ns for path in home.rglob("*.bin")} == token_files
    status = cli("campaign", "status", "search", "--json").json
    assert (status["runs"], status["tokens"]) == (planned["runs"], planned["tokens"])

    # The clusters have equally many documents, of very different lengths.
    natural = sorted(source["natural"] for source in found["sources"])
    assert natural[-1] > 5 * natural[0]
    assert all(len(one["seeds"]) == 2 for one in found["verdict"]["mixtures"].values())

    base = next(Path("search/runs").glob("natural-*")) / "model"
    Path("final.yaml").write_text(
        f"model: {{from: {base}}}\n" + Path("search/sources.yaml").read_text()
    )
    short = ("data.seq_len=32", "train.tokens=40K", "train.batch_size=25", "logging.report=false")
    assert cli("train", "final.yaml", *short, "logging.samples=0", "--out", "final").code == 0
    last = RunFolder(home / "final").read_metrics()[-1]
    for name, weight in found["best"].items():
        assert last.get(f"share/{name}", 0) == pytest.approx(weight, abs=0.01)
