"""The walk-through of docs/finetuning.md."""

import io
import json

import pytest

from support.paths import reference
from support.questions import chat

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.acceptance
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("flags", "penalty"), [(["--loop-drills", 1], 1.0), ([], 1.1)], ids=["drills", "penalty"]
)
def test_a_few_minutes_on_gsm8k(tmp_path, cli, capsys, monkeypatch, flags, penalty):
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
    run("finetune", MODEL, file, "train.epochs=1", "--limit", 300, *flags, "--out", out)
    assert held_out_loss(out)["loss"] < held_out_loss(MODEL)["loss"] - 0.1

    answers = json.loads((out / "samples.json").read_text())["answers"]
    # A GSM8K answer's last line begins with ####.
    complete = [answer["after"] for answer in answers if "####" in answer["after"]]
    assert complete
    assert not any("[no end" in text for text in complete)

    held_out = map(json.loads, (out / "held_out.jsonl").read_text().splitlines())
    questions = [row["messages"][-2]["content"] for row in held_out]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n/new\n".join(questions)))
    talk = run("chat", out, "--repetition-penalty", penalty, "--max-tokens", 400)
    assert talk.out.count("####") >= len(questions)
    assert "was cut" not in talk.err

    tokenizer = AutoTokenizer.from_pretrained(out / "model", padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(out / "model")
    inputs = tokenizer.apply_chat_template(
        list(map(chat, questions)), add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    written = model.generate(
        **inputs, max_new_tokens=400, do_sample=False, repetition_penalty=penalty
    )
    replies = written[:, inputs["input_ids"].shape[1] :].tolist()
    assert all(tokenizer.eos_token_id in reply for reply in replies)
    if penalty == 1:  # The run's own answers are plain greedy ones too.
        assert not any("[no end" in answer["after"] for answer in answers)
