"""From a JSONL corpus, through a sweep in a Slurm queue, to one longer run on four GPUs."""

import csv
from pathlib import Path

import pytest

from support.awkward import FOLDER
from support.campaigns import write_campaign
from support.tiny import write_corpus
from treadle.run_folder import RunFolder

pytestmark = pytest.mark.external

RECIPE = """\
model: {width: 32, layers: 2, heads: 2}
data: {seq_len: 32, sources: {$(id): tokens}}
train: {device: cpu, batch_size: 8, precision: fp32}
checkpoint: {every: 2, keep: 1}
logging: {every: 1, report: false, samples: 0}
"""


def test_sweep_three_rates_then_extend_the_best(cli, tmp_path, monkeypatch, slurm_cluster):
    tmp_path /= FOLDER
    tmp_path.mkdir()
    monkeypatch.chdir(tmp_path)
    corpus = write_corpus(tmp_path / "corpus.jsonl", documents=2000)
    assert cli("tokenizer", corpus, "--vocab-size", 280, "--out", "tok").code == 0
    assert cli("prepare", corpus, "--tokenizer", "tok", "--out", "tokens").code == 0
    Path("small.yaml").write_text(RECIPE)
    plan = cli("plan", "small.yaml", "train.tokens=7680", "--device-memory", 40, "--json").json
    assert (plan["steps"], plan["fits"]) == (30, True)
    assert cli("train", "small.yaml", "train.tokens=512", "--out", "smoke").code == 0

    grid, horizons = {"optimizer.lr": [1e-4, 1e-3, 1e-2]}, {"tokens": [7680]}
    file = write_campaign(
        tmp_path / "rates.yaml", recipe="small.yaml", grid=grid, horizons=horizons
    )
    sweep = ("campaign", "run", file, "--out", "sweep", "--jobs", 3, "--slurm", "--time", "4h")
    assert "Did you mean 'batch_size'" in cli(*sweep, "train.bacth_size=8").err
    status = cli(*sweep, "--gpus", 1, "--json").json
    assert status["states"]["finished"] == 3
    assert cli(*sweep, "--gpus", 1, "--json").json == status
    assert len(list(tmp_path.glob("sweep/jobs/*/slurm/*.log"))) == 3

    best = RunFolder(Path(status["best_run"]))
    longer = ("train", best.recipe, "train.tokens=23040")
    on_four = ("--slurm", "--nodes", 2, "--gpus", 2)
    assert cli(*longer, "--continue-from", best.path, "--out", "longer", *on_four).code == 0
    fresh = cli(*longer, "--out", "fresh", "--json").json
    slurm_cluster.wait()
    extended = RunFolder(tmp_path / "longer")
    result = extended.read_result()
    assert (result.tokens, result.hardware["processes"]) == (23040, 4)
    assert [line["tokens"] for line in extended.read_metrics()] == list(range(256, 23041, 256))
    assert result.val_loss == pytest.approx(fresh["val_loss"], abs=1e-3)
    assert extended.read_metrics()[:24] == best.read_metrics()[:24]

    assert cli("campaign", "audit", "sweep").code == cli("campaign", "report", "sweep").code == 0
    with Path("sweep/runs.csv").open(newline="") as table:
        losses = [float(row["val_loss"]) for row in csv.DictReader(table)]
    assert (len(losses), min(losses)) == (3, best.read_result().val_loss)
    assert cli("report", best.path, "longer", "--out", "both.csv").code == 0
    with Path("both.csv").open(newline="") as table:
        rows = [(row["train.tokens"], float(row["val_loss"])) for row in csv.DictReader(table)]
    assert rows == [("7680", min(losses)), ("23040", result.val_loss)]
