"""The walk-through of docs/continued-pretraining.md, run from the page's own text."""

import re
import subprocess

import pytest

from support.corpora import write_domains
from support.paths import ROOT
from treadle.run_folder import RunFolder


def block(language, holding):
    page = (ROOT / "docs/continued-pretraining.md").read_text()
    blocks = re.findall(rf"^```{language}\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    return next(text for text in blocks if holding in text)


@pytest.mark.acceptance
@pytest.mark.timeout(3600)
def test_smollm2_learns_german_and_keeps_its_english(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_domains(tmp_path / "corpus")
    subprocess.run(["sh", "-ec", block("sh", "mkdir held-out")], check=True)
    (tmp_path / "german.yaml").write_text(block("yaml", "german.jsonl"))
    tasks = ["--task=loss=held-out/german.jsonl", "--task=loss=held-out/english.jsonl", "--json"]
    layout = ["--seq-len=256", "--document-masking"]

    before = cli("eval", "HuggingFaceTB/SmolLM2-135M", *tasks, *layout).json
    assert cli("train", "german.yaml", "--out", "runs/german").code == 0
    after = cli("eval", "runs/german", *tasks).json

    assert after["loss:german"]["loss"] < before["loss:german"]["loss"] - 0.1
    assert after["loss:english"]["loss"] < before["loss:english"]["loss"] + 0.05
    last = RunFolder(tmp_path / "runs/german").read_metrics()[-1]
    assert last["full_val_loss"] == pytest.approx(after["loss:german"]["loss"], abs=0.01)
    assert last["eval/english/loss"] == pytest.approx(after["loss:english"]["loss"], abs=0.01)
    assert last["share/german"] == pytest.approx(0.75, abs=0.02)
