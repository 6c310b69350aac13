"""The walk-through of docs/finetuning.md."""

import io
import json

import pytest

from support.paths import reference
from support.questions import chat

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ASKED = 8


@pytest.mark.acceptance
@pytest.mark.timeout(3600)
def test_a_few_minutes_on_gsm8k(tmp_path, cli, capsys, monkeypatch):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    def run(*arguments):
        outcome = cli(*arguments)
        with capsys.disabled():
            print("$ treadle", *arguments, f"\n{outcome.err}{outcome.out}", flush=True)
        assert outcome.code == 0
        return outcome

    def held_out_loss(model):
        return run("eval", model, "--task", f"loss={out}/held_out.jsonl", "--json").json["loss"]

    file, out = reference("data/gsm8k/train.jsonl"), tmp_path / "gsm8k"
    run("inspect", file, "--model", MODEL, "--show", 1)
    run("finetune", MODEL, file, "train.epochs=1", "--limit", 300, "--out", out)
    assert held_out_loss(out)["loss"] < held_out_loss(MODEL)["loss"] - 0.1

    answers = json.loads((out / "samples.json").read_text())["answers"]
    ours = [(answer["after"], "[no end" not in answer["after"]) for answer in answers]
    monkeypatch.setattr("sys.stdin", io.StringIO(answers[0]["question"]))
    assert run("chat", out).out.strip()

    tokenizer = AutoTokenizer.from_pretrained(out / "model", padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(out / "model")
    inputs = tokenizer.apply_chat_template(
        [chat(answer["question"]) for answer in answers[:ASKED]],
        add_generation_prompt=True,
        padding=True,
        return_tensors="pt",
    )
    written = model.generate(**inputs, max_new_tokens=400, do_sample=False)
    replies = written[:, inputs["input_ids"].shape[1] :].tolist()
    theirs = [(tokenizer.decode(reply), tokenizer.eos_token_id in reply) for reply in replies]

    for outcomes in (ours, theirs):  # A GSM8K answer's last line begins with ####.
        assert {has_ended for text, has_ended in outcomes if "####" in text} == {True}
    endless = sum(not has_ended for _, has_ended in ours + theirs)
    assert not endless, f"{endless} of {len(ours + theirs)} greedy replies never end"
