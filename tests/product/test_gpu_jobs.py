"""The jobs around training, on CUDA against the CPU."""

import json
import math

import pytest
import torch

import treadle
from support import questions
from support.campaigns import tiny_campaign
from support.encoders import write_encoder
from support.evals import hellaswag_rows, read_rows, write_random_model, write_rows
from support.runs import metrics
from support.tiny import tiny_recipe, write_corpus
from treadle.evals.evaluate import evaluate
from treadle.mixture.clustering.embedding import Embedder
from treadle.planning.finetune import finetune_recipe
from treadle.reports.curves import PROBE_FOLDER

pytestmark = pytest.mark.gpu
DEVICES = {
    "cuda": ["train.device=cuda"],
    "cpu": ["train.device=cpu", "train.precision=fp32", "train.kernels=plain"],
}


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        (["train.precision=fp32"], 1e-3),
        (["train.precision=bf16"], 5e-2),
        (["train.precision=bf16", "lora.rank=4", "train.recompute_every=1"], 5e-2),
        (["train.precision=fp32", "train.compile=true"], 1e-3),
    ],
)
def test_fine_tuning(tmp_path, settings, tolerance):
    base = questions.write_model(tmp_path / "base")
    path = questions.write_csv(tmp_path / "qa.csv", questions.sums(60))
    for device, own in DEVICES.items():
        overrides = [*settings, *own, "train.steps=8", "logging.every=1"]
        overrides += ["eval.every=4", *(["train.compile=false"] if device == "cpu" else [])]
        treadle.train(finetune_recipe(str(base), str(path), overrides), tmp_path / device)
    for key in ("loss", "val_loss"):
        found, expected = (metrics(tmp_path / device, key) for device in DEVICES)
        assert found == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 2e-2)])
def test_scores(tmp_path, precision, tolerance):
    model = write_random_model(tmp_path / "model")
    swag = write_rows(tmp_path / "swag.jsonl", hellaswag_rows(20))
    answers = write_rows(tmp_path / "a.jsonl", [{"problem": "Who?", "answer": "Zoë"}])
    text = write_corpus(tmp_path / "text.jsonl", documents=20)

    def scores(loaded):
        return [
            evaluate(loaded, f"loss={text}", document_masking=True)["loss"]["loss"],
            evaluate(loaded, f"simpleqa_wiki_nll={answers}")["simpleqa_wiki_nll"]["nll"],
            evaluate(loaded, f"hellaswag={swag}")["hellaswag"]["acc_norm"],
        ]

    found = scores(treadle.load(model, "cuda", precision))
    expected = scores(treadle.load(model, "cpu", "fp32"))
    assert found[:2] == pytest.approx(expected[:2], rel=tolerance)
    assert found[2] == pytest.approx(expected[2], abs=5 * tolerance)


def test_answers_in_bf16_are_the_trained_ones(tmp_path):
    facts = [("Agent?", "007"), ("And the sky?", "Blue, mostly."), ("Cat?", "Meow")]
    base = questions.write_model(tmp_path / "base")
    path = questions.write_csv(tmp_path / "qa.csv", facts)
    settings = ["train.steps=100", "train.batch_size=3", "optimizer.lr=5e-3"]
    recipe = finetune_recipe(str(base), str(path), [*settings, "data.validation_fraction=0"])
    treadle.train(recipe, tmp_path / "run")
    loaded = treadle.load(tmp_path / "run", "cuda", "bf16")
    evaluate(loaded, f"mine={path}", chat=True, per_example=tmp_path / "out.jsonl")
    assert [row["answer"] for row in read_rows(tmp_path / "out.jsonl")] == [a for _, a in facts]


def test_a_watched_run(tmp_path):
    swag = write_rows(tmp_path / "swag.jsonl", hellaswag_rows(4))
    watched = ["train.precision=bf16", "logging.report=true", "logging.samples=1"]
    watched += ["logging.probe_every=4", "logging.profile={wait: 1, warmup: 1, active: 2}"]
    watched += ["eval.every=6", f"eval.tasks=[hellaswag={swag}]"]
    for device, own in DEVICES.items():
        treadle.train(tiny_recipe(tmp_path, watched + own), tmp_path / device)
    run = tmp_path / "cuda"
    assert len(metrics(run, "eval/hellaswag/acc_norm")) == 2
    assert "Self CUDA" in next((run / "profile").glob("*.txt")).read_text()
    assert (run / "report.html").exists()
    found, expected = (
        json.loads((tmp_path / device / PROBE_FOLDER / "step-4.json").read_text())["modules"]
        for device in DEVICES
    )
    for name, kinds in expected.items():
        assert found[name]["output"]["std"] == pytest.approx(kinds["output"]["std"], rel=0.05)


def test_a_campaign_trains_on_the_gpu(tmp_path, cli):
    outcome = cli("campaign", "run", tiny_campaign(tmp_path), "--out", tmp_path / "out")
    assert outcome.code == 0, outcome.err
    results = [json.loads(path.read_text()) for path in (tmp_path / "out").rglob("result.json")]
    assert {result["hardware"]["device"] for result in results} == {"cuda"}
    assert all(math.isfinite(result["val_loss"]) for result in results)


def test_embeddings(tmp_path, monkeypatch):
    folder, texts = write_encoder(tmp_path), ["whale ship", "import class return", "buy"]
    found = Embedder(folder, None)(texts)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert found == pytest.approx(Embedder(folder, None)(texts), abs=1e-4)
