"""The walk-through of docs/finetuning.md. It prints the figures that the page gives."""

import json

import pytest

from support.paths import reference

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES, QUESTIONS = 160, 100


@pytest.mark.acceptance
@pytest.mark.timeout(7200)
def test_gsm8k_before_and_after_tuning_with_the_defaults(tmp_path, cli, capsys):
    def run(*arguments):
        outcome = cli(*arguments)
        with capsys.disabled():
            print("$ treadle", *arguments, f"\n{outcome.err}{outcome.out}", flush=True)
        assert outcome.code == 0
        return outcome

    def scores(model):
        """And the share of replies that end with `#### N`, as GSM8K's own answers do."""
        task = ["--task", f"gsm8k={reference('data/gsm8k/test.jsonl')}", "--shots", 0]
        replies = tmp_path / "replies.jsonl"
        run("eval", model, *task, "--limit", QUESTIONS, "--per-example", replies)
        rows = [json.loads(line) for line in replies.read_text().splitlines()]
        in_form = sum(row["answer"].rpartition("\n")[2].startswith("####") for row in rows)
        with capsys.disabled():
            print(f"Replies that end with ####: {in_form} of {len(rows)}", flush=True)
        return in_form / len(rows)

    def held_out_loss(model):
        task = f"loss={out}/held_out.jsonl"
        return run("eval", model, "--task", task, "--json").json["loss"]["loss"]

    file, out = reference("data/gsm8k/train.jsonl"), tmp_path / "gsm8k"
    run("inspect", file, "--model", MODEL, "--show", 1)
    before = scores(MODEL)
    run("finetune", MODEL, file, "--limit", EXAMPLES, "--out", out)
    after = scores(out)
    assert held_out_loss(out) < held_out_loss(MODEL) - 0.1
    assert after > before + 0.25
