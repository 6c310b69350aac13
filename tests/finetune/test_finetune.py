import csv
import io
import json
import math

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.attention import SDPBackend, sdpa_kernel

from support import questions
from support.questions import LLAMA_STYLE, chat, sums, write_csv, write_jsonl
from support.tiny import write_corpus
from treadle.data.batches import lay_out
from treadle.data.examples import reading
from treadle.data.examples.source import open_all_examples
from treadle.data.rows import IGNORED
from treadle.inference.loading import load
from treadle.planning.finetune import finetune_recipe
from treadle.recipe.schema import Recipe
from treadle.text.chat import chat_format, prompt_ids
from treadle.training.run import train

QUICK = ["train.precision=fp32", "logging.report=false", "logging.samples=0"]
UNSPLIT = [*QUICK, "data.validation_fraction=0"]
# With these, one AdamW step moves each weight by g / (|g| + 1), from which g can be read.
ONE_PLAIN_STEP = [
    *["train.steps=1", "schedule.name=constant", "schedule.warmup_steps=0"],
    *["optimizer.lr=1", "optimizer.eps=1", "optimizer.weight_decay=0", "optimizer.clip=null"],
]
FACTS = [("Agent?", "007"), ("Sky?", "Blue, mostly."), ("Cat?", "Meow")]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return questions.write_model(tmp_path_factory.mktemp("models") / "base")


def in_transformers(folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    return AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def true_gradients(base):
    """From transformers, one unpadded example at a time, over the count of all answer tokens."""
    model, _ = in_transformers(base)
    encoded = [chat_format(load(base).tokenizer).encode(chat(*pair))[0] for pair in sums(8)]
    count = sum(int(example.in_answer.sum()) for example in encoded)
    for example in encoded:
        ids = torch.tensor(example.ids).long()[None]
        labels = ids.masked_fill(~torch.tensor(example.in_answer), IGNORED)
        model(ids, labels=labels, num_items_in_batch=count).loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize(
    "layout",
    [
        ["data.seq_len=64", "train.micro_batch_size=1"],
        ["data.seq_len=64", "train.micro_batch_size=8"],
        ["data.seq_len=128", "train.micro_batch_size=3"],
        ["data.seq_len=512"],
        ["data.seq_len=128", "--nproc=2"],
    ],
    ids=["8x1", "1x8", "packed in pairs", "all in one sequence", "two ranks"],
)
def test_gradients_depend_on_neither_micro_batches_nor_packing(
    base, true_gradients, layout, tmp_path, cli
):
    """Seen in other trainers: micro-batches give short examples too much weight."""
    path = write_csv(tmp_path / "qa.csv", sums(8))
    outcome = cli(
        "finetune", base, path, *UNSPLIT, *ONE_PLAIN_STEP, *layout, "--out", tmp_path / "r"
    )
    assert outcome.code == 0, outcome.err
    before, after = (load_file(f / "model.safetensors") for f in (base, tmp_path / "r/model"))
    for name, expected in true_gradients.items():
        moved = before[name] - after[name]
        torch.testing.assert_close(moved / (1 - moved.abs()), expected, rtol=1e-4, atol=2e-6)


@pytest.mark.parametrize(
    ("device", "backend"),
    [
        ("cpu", SDPBackend.MATH),
        ("cpu", SDPBackend.FLASH_ATTENTION),
        pytest.param("cuda", SDPBackend.MATH, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("gradients", [False, True], ids=["scoring", "training"])
def test_packed_examples_do_not_see_each_other(base, tmp_path, device, backend, gradients):
    """On CUDA, training takes FlexAttention instead of the given backend.

    Seen in other trainers: packed examples see each other.
    """
    loaded = load(base, device, "fp32")

    def last_logits(*pairs):
        data = finetune_recipe(str(base), str(write_csv(tmp_path / "qa.csv", pairs))).data
        source = open_all_examples(data.sources["examples"], data, loaded.tokenizer)
        rows = [source.row(index) for index in range(len(source))]
        (batch,) = lay_out(rows, 128, 1)
        tokens = torch.tensor(batch.tokens, device=device)
        documents = None if len(rows) == 1 else torch.tensor(batch.documents, device=device)
        with sdpa_kernel(backend), torch.set_grad_enabled(gradients):
            logits = loaded.model.logits(loaded.model.hidden(tokens, documents))
        end = sum(len(row.tokens) for row in rows)
        return logits[0, end - len(rows[-1].tokens) : end]

    packed = last_logits(("The first", "example"), ("B", "b"))
    assert torch.equal(packed, last_logits(("An edited", "EXAMPLE"), ("B", "b")))
    torch.testing.assert_close(packed, last_logits(("B", "b")))


@pytest.fixture(scope="module", params=[None, LLAMA_STYLE], ids=["base model", "chat model"])
def overfitted(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("overfitted")
    model = questions.write_model(folder / "base", request.param)
    path = write_csv(folder / "qa.csv", FACTS)
    settings = [*UNSPLIT, "train.steps=100", "train.batch_size=3", "optimizer.lr=5e-3"]
    train(finetune_recipe(str(model), str(path), settings), folder / "run")
    return folder / "run"


def test_replies_end_in_transformers_although_padding_is_eos(overfitted):
    """Seen in other trainers: a prompt starts with two BOS tokens; the end of an answer is not
    trained on, so replies go on.
    """
    model, tokenizer = in_transformers(overfitted / "model")
    assert tokenizer.pad_token_id == tokenizer.eos_token_id
    for question, answer in FACTS:
        inputs = tokenizer.apply_chat_template(
            chat(question),
            add_generation_prompt=True,
            return_tensors="pt",
            date_string="26 Jul 2024",
        )
        prompt = inputs["input_ids"][0].tolist()
        assert prompt == prompt_ids(load(overfitted).tokenizer, chat(question))
        assert prompt.count(tokenizer.bos_token_id) == 1
        reply = model.generate(**inputs, max_new_tokens=40, do_sample=False)[0, len(prompt) :]
        assert tokenizer.decode(reply[:-1]) == answer


def test_chat_answers_and_stops(overfitted, cli, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Agent?\n\n/new\nSky?\n/quit\nCat?\n"))
    assert cli("chat", overfitted).out == "007\nBlue, mostly.\n"
    monkeypatch.setattr("sys.stdin", io.StringIO("Cat?\n"))
    whole = cli("chat", overfitted, "--json")
    assert (whole.json, whole.err) == ({"messages": chat("Cat?", "Meow")}, "")
    monkeypatch.setattr("sys.stdin", io.StringIO("Cat?"))
    cut = cli("chat", overfitted, "--max-tokens", 2)
    assert cut.out == "Me\n"
    assert "cut at 2 tokens" in cut.err


def test_a_long_chat_forgets_its_oldest_turns(overfitted, cli, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("x" * 600 + "\nAgent?\n"))
    outcome = cli("chat", overfitted, "--max-tokens", 20, "--json")
    assert outcome.json["messages"][2:] == chat("Agent?", "007")
    assert "oldest turns" in outcome.err


def test_from_a_spreadsheet_to_answers_before_and_after(base, tmp_path, cli):
    rows = [(question, f"={answer}") for question, answer in sums(40)]
    keys = {"header": ("Frage", "Antwort"), "delimiter": ";", "encoding": "utf-8-sig"}
    path = write_csv(tmp_path / "Fragen 1.csv", rows, **keys)
    test = write_csv(tmp_path / "test.csv", [("99+99?", "=198"), rows[0], rows[1]], **keys)
    run = tmp_path / "run"
    command = ["finetune", base, path, f"data.test={test}", "--out", run, "--json"]
    refused = cli(*command)
    assert (refused.code, "--question" in refused.err, run.exists()) == (2, True, False)

    command += ["--question", "frage", "--answer", "antwort"]
    outcome = cli(*command)
    result = outcome.json
    assert "also in held-out data" in outcome.err
    assert result["steps"] == math.ceil(3 * 34 / 8)
    assert result["test_loss"] > 0
    assert cli(*command).json == result

    def loss(model):
        return cli("eval", model, "--task", f"loss={run}/held_out.jsonl", "--json").json["loss"]

    assert loss(run)["loss"] == pytest.approx(result["val_loss"], rel=0.02)
    assert loss(run)["loss"] < loss(base)["loss"] - 0.5

    answers = json.loads((run / "samples.json").read_text())["answers"]
    with (run / "answers.csv").open(newline="", encoding="utf-8-sig") as file:
        table = list(csv.DictReader(file))
    assert len(table) == 4
    for line, answer in zip(table, answers, strict=True):
        question, reference = rows[int(line["row"]) - 2]
        assert (line["question"], line["reference"]) == (question, f"'{reference}")
        assert answer["before"] != answer["after"]
        assert question in (run / "report.html").read_text()


def test_lora_is_merged_into_the_model(base, tmp_path):
    path = write_csv(tmp_path / "qa.csv", sums(8))
    train(finetune_recipe(str(base), str(path), [*UNSPLIT, "lora.rank=2"]), tmp_path / "run")
    before, after = (load_file(f / "model.safetensors") for f in (base, tmp_path / "run/model"))
    assert before.keys() == after.keys()
    for name, weight in before.items():
        change = torch.atleast_2d(after[name] - weight)
        assert torch.linalg.matrix_rank(change, atol=1e-6) == (2 if "proj" in name else 0), name


def test_examples_mix_with_text_in_any_recipe(tmp_path):
    sources = {
        "text": write_corpus(tmp_path / "t.jsonl"),
        "qa": write_csv(tmp_path / "q.csv", sums(30)),
    }
    values = {"model": {"width": 32, "layers": 1}, "data": {"seq_len": 64, "sources": sources}}
    recipe = Recipe.from_dict(values, [*QUICK, "train.steps=2", "logging.samples=2"])
    assert train(recipe, tmp_path / "run").val_losses.keys() == {"text", "qa"}
    samples = json.loads((tmp_path / "run/samples.json").read_text())
    assert [answer["before"] for answer in samples["answers"]] == [None, None]
    assert samples["samples"][0]["prompt"]


def test_defaults_follow_the_file_and_yield_to_overrides(base, tmp_path):
    path = str(write_csv(tmp_path / "qa.csv", [*sums(250), ("Long?", "x" * 200)]))
    recipe = finetune_recipe(str(base), path)
    assert (recipe.data.seq_len, recipe.train.epochs, recipe.train.final_model) == (256, 3, "best")
    recipe = finetune_recipe(str(base), path, ["train.steps=600", "data.validation_fraction=0.02"])
    assert (recipe.train.epochs, recipe.eval.every, recipe.train.final_model) == (None, 100, "last")


def test_a_mistyped_file_is_not_looked_for_on_the_hub(base, tmp_path, cli):
    outcome = cli("finetune", base, "data/qa.csv", "--out", tmp_path / "run")
    assert (outcome.code, "matches no file" in outcome.err) == (2, True)


def test_a_dataset_with_configurations_and_splits(base, tmp_path, monkeypatch):
    """`datasets` reads a local folder of this name as it would the hub's repository."""
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "sums"
    folder.mkdir()
    card = []
    for config, keys in {"a": ("question", "answer"), "b": ("Prompt", "Completion")}.items():
        files = [{"split": split, "path": f"{config}-{split}.jsonl"} for split in ("train", "test")]
        for file, count in zip(files, (5, 2), strict=True):
            write_jsonl(
                folder / file["path"], [dict(zip(keys, p, strict=True)) for p in sums(count)]
            )
        card.append({"config_name": config, "data_files": files})
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(card)}\n---\n")
    monkeypatch.setattr("treadle.planning.finetune.is_hub_id", lambda name: True)
    keys = {"config": "all", "limit": 8}
    data = finetune_recipe(str(base), "sums", ["data.test.split=test"], keys).data
    counts = [len(reading.read_examples(s).examples) for s in (data.sources["examples"], data.test)]
    assert counts == [8, 4]
