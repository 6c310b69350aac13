import csv
import math

import pytest
import torch

from support.evals import hellaswag_rows, read_rows, write_random_model, write_rows
from treadle.evals.evaluate import evaluate
from treadle.inference.generation import Completion
from treadle.inference.loading import LoadedModel
from treadle.text.chat import ensure_chat_template, prompt_ids
from treadle.text.tokenizer import load_tokenizer

QUESTIONS = [{"question": "=1+1", "answer": "two"}, {"question": "who is it", "answer": "the cat"}]


def test_loss_is_what_transformers_computes_on_every_token(loaded, reference_model, tmp_path):
    text = "Grüße aus dem Wald. " * 7
    (tmp_path / "a.txt").write_text(text.strip())
    scores = evaluate(loaded, f"loss={tmp_path / 'a.txt'}", seq_len=50)["loss"]
    ids = torch.tensor([*text.strip().encode(), 256])
    nats = sum(
        torch.nn.functional.cross_entropy(
            reference_model(row[None]).logits[0], targets, reduction="sum"
        ).item()
        for row, targets in zip(ids[:-1].split(50), ids[1:].split(50), strict=True)
    )
    assert (scores["count"], scores["tokens"]) == (4, len(ids) - 1)
    assert scores["loss"] == pytest.approx(nats / (len(ids) - 1), abs=1e-4)
    assert scores["perplexity"] == pytest.approx(math.exp(scores["loss"]))
    assert scores["bits_per_byte"] == pytest.approx(nats / math.log(2) / (len(ids) - 2), abs=1e-4)


def test_masked_documents_are_scored_as_if_alone(loaded, reference_model, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"text": "one cat"}, {"text": "two dogs"}])
    scores = evaluate(loaded, f"loss={path}", document_masking=True)["loss"]
    # The first document's EOS still predicts the second's first token.
    pieces = [torch.tensor([ids]) for ids in ([*b"one cat", 256, *b"t"], [*b"two dogs", 256])]
    losses = [reference_model(ids, labels=ids).loss.item() for ids in pieces]
    assert (scores["tokens"], scores["loss"]) == (16, pytest.approx(sum(losses) / 2, abs=1e-4))


def test_written_answers_are_transformers_greedy_ones(loaded, reference_model, tmp_path):
    task, out = f"nq={write_rows(tmp_path / 'nq.jsonl', QUESTIONS)}", tmp_path / "out.jsonl"
    evaluate(loaded, task, per_example=out)
    for row in read_rows(out):
        prompt = torch.tensor([list(row["prompt"].encode())])
        ids = reference_model.generate(prompt, max_new_tokens=32, do_sample=False)[0]
        text = loaded.tokenizer.decode(ids[prompt.shape[1] :].tolist(), skip_special=True)
        assert row["answer"] == text.split("\n")[0].split(".")[0].split(",")[0].strip()


def test_the_answers_likelihood_is_given_per_answer_token_and_character(
    loaded, reference_model, tmp_path
):
    path = write_rows(tmp_path / "a.jsonl", [{"problem": "Who?", "answer": "Zoë"}])
    scores = evaluate(loaded, f"simpleqa_wiki_nll={path}")["simpleqa_wiki_nll"]
    ids = torch.tensor([list("Answer these questions:\n\nQ: Who?\nA: Zoë".encode())])
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < ids.shape[1] - 5, -100)
    per_token = reference_model(ids, labels=labels).loss.item()
    assert [scores[key] for key in ("nll", "nll_per_token", "nll_per_char")] == pytest.approx(
        [5 * per_token, per_token, 5 * per_token / 3], abs=1e-3
    )


def test_right_and_partly_right_answers_are_counted(loaded, tmp_path, monkeypatch):
    def completions(self, requests, **_):
        for number, request in enumerate(requests):
            text = b" Two.\nQuestion: more" if b"=" in bytes(request.prompt) else b" cat food"
            yield Completion(number, list(text))

    monkeypatch.setattr(LoadedModel, "completions", completions)
    scores = evaluate(loaded, f"mine={write_rows(tmp_path / 'q.jsonl', QUESTIONS)}")["mine"]
    assert (scores["exact_match"], scores["f1"]) == pytest.approx((0.5, (1 + 2 / 3) / 2))


def test_a_chat_model_is_asked_as_it_was_trained(cli, tmp_path):
    """Seen in other trainers: a prompt starts with two BOS tokens."""
    tokenizer = ensure_chat_template(load_tokenizer("bytes"))
    model = write_random_model(tmp_path / "model", context=128, tokenizer=tokenizer)
    task, out = f"mine={write_rows(tmp_path / 'q.jsonl', QUESTIONS)}", tmp_path / "out.jsonl"
    turns = [("user", "who is it"), ("assistant", "the cat"), ("user", "=1+1")]
    ids = prompt_ids(tokenizer, [{"role": role, "content": text} for role, text in turns])
    assert cli("eval", model, "--task", task, "--shots=1", "--limit=1", "--per-example", out).out
    assert read_rows(out)[0]["prompt"] == tokenizer.decode(ids)
    assert cli("eval", model, "--task", task, "--no-chat", "--limit=1", "--per-example", out).out
    assert read_rows(out)[0]["prompt"] == "Question: =1+1\nAnswer:"


def test_the_command_scores_several_tasks_and_writes_every_example(cli, model_folder, tmp_path):
    swag = write_rows(tmp_path / "swag é.jsonl", hellaswag_rows(9))
    nq = write_rows(tmp_path / "nq.jsonl", [{"question": "sum", "answer": "=1+1"}])
    out = tmp_path / "out.csv"
    tasks = ["--task", f"hellaswag={swag}", "--task", f"nq={nq}", "--limit", 5]
    scores = cli("eval", model_folder, *tasks, "--json", "--per-example", out).json
    assert list(scores["hellaswag"]) == [
        "count",
        "acc",
        "acc_stderr",
        "acc_norm",
        "acc_norm_stderr",
    ]
    assert (scores["hellaswag"]["count"], scores["nq"]["count"]) == (5, 1)
    with out.open(newline="") as file:
        *choices, answer = csv.DictReader(file)
    assert sum(int(row["acc"]) for row in choices) / 5 == scores["hellaswag"]["acc"]
    assert answer["reference"] == "'=1+1"
    table = cli("eval", model_folder, *tasks).out.splitlines()
    assert table[1].split()[:3] == ["hellaswag", "acc", f"{scores['hellaswag']['acc']:.4f}"]


def test_prompts_longer_than_the_context_are_cut_with_a_warning(cli, tmp_path):
    model = write_random_model(tmp_path / "model", context=16)
    swag = write_rows(tmp_path / "swag.jsonl", hellaswag_rows(3))
    nq = write_rows(tmp_path / "nq.jsonl", QUESTIONS)
    outcome = cli("eval", model, "--task", f"hellaswag={swag}", "--task", f"nq={nq}", "--json")
    assert [scores["count"] for scores in outcome.json.values()] == [3, 2]
    assert "hellaswag: 3 prompts lose their start" in outcome.err
    assert "nq: 2 prompts lose their start" in outcome.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name a task"),
        (["--task", "loss"], "loss=FILE"),
        (["--task", "nq=absent.jsonl"], "absent.jsonl"),
        (["--task", "nq="], "path is empty"),
        (["--task", "hellaswag=q.jsonl"], "q.jsonl, line 1 has no 'activity_label'"),
        (["--task", "nq=q.jsonl", "--limit", "0"], "limit"),
        (["--task", "nq=q.jsonl", "--seq-len", "8"], "applies to none"),
        (["--task", "nq=q.jsonl", "--per-example", "q.jsonl"], "task's own file"),
        (["--task", "nq=q.jsonl", "--per-example", "absent/out.csv"], "folder is missing"),
        (["--task", "nq=q.jsonl", "--record", "3"], "own eval.tasks"),
    ],
)
def test_bad_input_is_refused_before_the_model_is_read(
    cli, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "q.jsonl", QUESTIONS)
    outcome = cli("eval", "absent-model", *arguments)
    assert outcome.code == 2
    assert message in outcome.err


def test_the_encoding_of_a_tasks_file_can_be_named(cli, model_folder, tmp_path):
    text, out = "Ţară şi ştiinţă", tmp_path / "out.jsonl"
    (tmp_path / "a.txt").write_bytes(text.encode("cp852"))
    (tmp_path / "qa.csv").write_bytes(f"question,answer\n{text},da\n".encode("cp852"))
    tasks = [f"--task=loss={tmp_path / 'a.txt'}", f"--task=own={tmp_path / 'qa.csv'}"]
    flags = ("--encoding", "cp852", "--max-tokens", 1, "--per-example", out, "--json")
    assert cli("eval", model_folder, *tasks, *flags).json["loss"]["tokens"] == len(text.encode())
    assert text in read_rows(out)[-1]["prompt"]
    assert "`sheet` does not apply" in cli("eval", model_folder, tasks[1], "--sheet", "A").err


def test_a_folder_of_questions_is_scored_without_its_notes(loaded, tmp_path):
    write_rows(tmp_path / "qa.jsonl", QUESTIONS)
    (tmp_path / "README.md").write_text("# Card")
    assert evaluate(loaded, f"own={tmp_path}", max_tokens=1)["own"]["count"] == 2
