"""lm-eval as the yardstick, and as a source of tasks. Its datasets are served from local rows."""

import json
import subprocess
import sys

import numpy as np
import pytest

from support.evals import hellaswag_rows, read_rows, write_random_model, write_rows
from support.paths import ROOT, reference
from support.tiny import tiny_recipe
from treadle import train
from treadle.evals.evaluate import evaluate
from treadle.inference.loading import load
from treadle.run_folder import RunFolder
from treadle.text.chat import ensure_chat_template
from treadle.text.tokenizer import load_tokenizer

TEXTS = ["The cat sat on the mat . " * 30, "A dog ."]
DATASETS = {
    "hellaswag": hellaswag_rows(12),
    "nq_open": [{"question": "who " * n, "answer": [f"cat {n}"]} for n in range(1, 7)],
    "gsm8k": [{"question": f"{n}+1?", "answer": f"#### {n + 1}"} for n in range(6)],
    "lambada": [{"text": f"the cat sat on mat {n}"} for n in range(3)],
    "wikitext": [{"page": text} for text in TEXTS],
}


@pytest.fixture
def _local_datasets(monkeypatch):
    import datasets

    def load_dataset(path, *_, **__):
        rows = next(rows for name, rows in DATASETS.items() if name in path)
        splits = ("train", "validation", "test")
        return datasets.DatasetDict({split: datasets.Dataset.from_list(rows) for split in splits})

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)


@pytest.mark.external
@pytest.mark.usefixtures("_local_datasets")
@pytest.mark.parametrize(
    ("name", "shots", "chat"),
    [
        ("hellaswag", 2, False),
        ("hellaswag", 2, True),
        ("nq_open", 1, False),
        ("nq_open", 1, True),
        ("wikitext", None, False),
    ],
)
def test_its_tasks_score_as_they_do_on_its_own_transformers_backend(tmp_path, name, shots, chat):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM

    from treadle.evals.harness_tasks import task_manager

    out = tmp_path / "out.jsonl"
    tokenizer = ensure_chat_template(load_tokenizer("bytes"))
    model_folder = write_random_model(tmp_path / "model", tokenizer=tokenizer)
    options = {"shots": shots, "chat": chat or None, "per_example": out}
    (ours,) = evaluate(load(model_folder, "cpu", "fp32"), f"lm_eval:{name}", **options).values()
    peer = HFLM(str(model_folder), device="cpu", dtype="float32")
    theirs = simple_evaluate(
        peer, tasks=[name], num_fewshot=shots, apply_chat_template=chat, task_manager=task_manager()
    )
    expected = {
        key.removesuffix(",none").replace(",", "_"): value
        for key, value in theirs["results"][name].items()
        if "," in key and "stderr" not in key
    }
    assert ours["count"] == len(DATASETS[name])
    assert {key: ours[key] for key in expected} == pytest.approx(expected, rel=1e-3)
    prompts = [sample["arguments"][0][0] for sample in theirs["samples"][name]]
    assert [row["prompt"] for row in read_rows(out)] == prompts
    if name == "nq_open":
        answers = [str(sample["filtered_resps"]) for sample in theirs["samples"][name]]
        assert [row["answer"] for row in read_rows(out)] == answers


@pytest.mark.external
@pytest.mark.usefixtures("_local_datasets")
@pytest.mark.parametrize("half", [None, "second"])
def test_the_built_in_hellaswag_is_lm_evals(loaded, tmp_path, half):
    path, out = write_rows(tmp_path / "a.jsonl", DATASETS["hellaswag"]), tmp_path / "out.jsonl"
    tasks = [{"name": "hellaswag", "path": path}, {"name": "lm_eval:hellaswag"}]
    scores = evaluate(loaded, [task | {"half": half} for task in tasks], limit=5, per_example=out)
    assert scores["hellaswag"] == pytest.approx(scores["lm_eval:hellaswag"])
    prompts = [row["prompt"] for row in read_rows(out)]
    assert prompts[:5] == prompts[5:]


@pytest.mark.external
@pytest.mark.usefixtures("_local_datasets")
@pytest.mark.parametrize(("reply", "strict"), [(" 1+2=3\n#### 3", 1 / 6), (" 2, or 3.", 0)])
def test_the_built_in_gsm8k_is_lm_evals(loaded, tmp_path, replying, reply, strict):
    replying(reply)
    path, out = write_rows(tmp_path / "a.jsonl", DATASETS["gsm8k"]), tmp_path / "out.jsonl"
    ours, theirs = evaluate(
        loaded, [f"gsm8k={path}", "lm_eval:gsm8k"], shots=0, per_example=out
    ).values()
    assert ours["exact_match_strict"] == theirs["exact_match_strict-match"] == strict
    assert ours["exact_match"] == theirs["exact_match_flexible-extract"] == 1 / 6
    prompts = [row["prompt"] for row in read_rows(out)]
    assert prompts[:6] == prompts[6:12]


@pytest.mark.external
@pytest.mark.usefixtures("_local_datasets")
def test_in_a_chat_its_tasks_judge_what_follows_the_reasoning(loaded, replying):
    replying("<think>\nA dog, perhaps.\n</think>\n\ncat 2")
    (scores,) = evaluate(loaded, "nq_open", chat=True).values()
    assert scores["exact_match_remove_whitespace"] == 1 / 6


@pytest.mark.external
@pytest.mark.usefixtures("_local_datasets")
def test_a_task_that_samples_is_refused_before_the_model_is_read(cli):
    outcome = cli("eval", "absent-model", "--task", "gsm8k_cot_self_consistency")
    assert outcome.code == 2
    assert "samples its answers" in outcome.err


@pytest.mark.external
@pytest.mark.usefixtures("_local_datasets")
def test_a_tag_gives_each_of_its_tasks(loaded):
    scores = evaluate(loaded, "lambada", limit=2)
    assert {name: task["count"] for name, task in scores.items()} == {
        "lambada/lambada_openai": 2,
        "lambada/lambada_standard": 2,
    }


@pytest.mark.external
def test_a_mistyped_task_gets_a_suggestion(cli):
    outcome = cli("eval", "absent-model", "--task", "helaswag")
    assert outcome.code == 2
    assert "Did you mean 'hellaswag'?" in outcome.err


@pytest.mark.external
def test_a_task_reads_a_dataset_laid_out_as_on_the_hub(loaded, tmp_path):
    (tmp_path / "dataset").mkdir()
    path = write_rows(tmp_path / "dataset" / "test.jsonl", DATASETS["hellaswag"])
    from_hub = evaluate(loaded, f"hellaswag=hub:{path.parent}::test")
    assert from_hub == evaluate(loaded, f"hellaswag={path}")


@pytest.mark.external
def test_the_benchmark_agrees_on_published_rows_in_miniature(model_folder):
    from runpy import run_path

    compare = run_path(str(ROOT / "benchmarks/hellaswag.py"))["compare"]
    result = compare(reference("data/evals/hellaswag.jsonl"), model_folder, parts=2, limit=12)
    assert result["examples_judged_differently"] == 0
    assert result["largest_log_probability_difference"] < 0.01


@pytest.mark.acceptance
@pytest.mark.timeout(3600)
def test_smollm2_scores_on_hellaswag_as_in_lm_eval():
    script, rows = ROOT / "benchmarks/hellaswag.py", reference("data/evals/hellaswag.jsonl")
    done = subprocess.run([sys.executable, script, rows], stdout=subprocess.PIPE, check=False)
    result = json.loads(done.stdout)
    assert result["count"] == 500
    for metric in ("acc", "acc_norm"):
        assert abs(result["treadle"][metric] - result["lm_eval"][metric]) <= 1


@pytest.mark.external
@pytest.mark.usefixtures("_local_datasets")
def test_a_bootstrapped_metric_is_scored_inside_a_run(tmp_path, monkeypatch):
    monkeypatch.setattr("multiprocessing.Pool", None)  # A signal to the job would strand it.
    recipe = tiny_recipe(tmp_path, ["train.steps=2", "eval.tasks=[lambada_openai]"])
    np.random.seed(5)
    assert train(recipe, tmp_path / "run").status == "finished"
    assert RunFolder(tmp_path / "run").read_metrics()[-1]["eval/lambada_openai/perplexity_stderr"]
    assert np.random.random() == np.random.RandomState(5).random()
