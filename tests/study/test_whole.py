"""From documents to a report."""

import json

import pytest
from scipy.stats import binomtest

import treadle
from support.invented import SUBJECTS, write_subjects
from support.tiny import write_corpus
from support.writer_server import completion
from treadle.data.corpus import open_corpus
from treadle.formats.find import find_model
from treadle.study.folder import StudyFolder
from treadle.study.recall import wilson
from treadle.study.report import describe
from treadle.study.training import study_recipe


def test_methods_are_compared_at_equal_tokens_on_a_quiz_that_the_writer_never_sees(
    cli, learner, server, tmp_path
):
    documents, _ = write_subjects(tmp_path, 2)
    (documents / "0.md").write_text(f"# <script>Lake Vorrin\n\n{SUBJECTS[0][1]}")
    quiz = documents / "quiz.jsonl"
    rows = [
        {"question": question, "answer": answer, "context": text, "text": question}
        for _, text, questions in SUBJECTS[:2]
        for question, answer in questions.items()
    ]
    quiz.write_text("".join(json.dumps(row) + "\n" for row in rows))
    general, out = write_corpus(documents / "general.jsonl"), documents / "out"
    command = ["study", learner, documents, "optimizer.lr=1e-2", "--out", out, "--tokens=4000"]
    command += ["--method=active", "--method=repeat", "--writer", server.url, "--json"]
    command += ["--quiz", quiz, "--general", general]
    result = cli(*command).json

    assert result["documents"] == 2
    assert not any(row["question"] in str(server.requests) for row in rows)
    assert result["quiz"] == {"path": str(quiz), "questions": 12, "model_written": False}
    active, repeat = result["methods"].values()
    assert active["trained_tokens"] == repeat["trained_tokens"] == 5120
    assert active["general_loss"] < result["before"]["general_loss"] - 1

    def prompts(name):
        (path,) = out.glob(f"scores/{name}-*.json")
        return [row["prompt"] for row in json.loads(path.read_text())["answers"]]

    for row, closed, opened in zip(rows, prompts("before"), prompts("with-document"), strict=True):
        assert row["context"] in opened
        assert row["context"] not in closed

    recipe = treadle.Recipe.load(f"{active['run']}/recipe.yaml")
    tokenizer = treadle.load(learner).tokenizer
    sources = open_corpus(recipe, tokenizer).sources
    read = {
        name: "".join(tokenizer.decode(source.row(n).tokens) for n in range(len(source)))
        for name, source in sources.items()
    }
    held_out = (out / "general-held-out.jsonl").read_text().splitlines()
    assert not any(json.loads(line)["text"] in read["general"] for line in held_out)
    assert all(text in read["documents"] for _, text, _ in SUBJECTS[:2])

    page = (out / "report.html").read_text()
    assert "&lt;script&gt;Lake Vorrin" in page
    assert "<script>" not in page
    server.requests = []
    again = cli(*command)
    assert (again.json, server.requests, "started" in again.err) == (result, [], False)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ([], (90_000, 256, 3)),
        (["train.tokens=50M"], (50_000_000, 1024, 32)),
        (["data.seq_len=1024"], (90_000, 1024, 1)),
        (["data.sources.documents.weight=8"], (160_000, 256, 6)),
        (["train.steps=7", "train.batch_size=2"], (None, 256, 2)),
    ],
)
def test_the_default_sizes_follow_the_users_changes(learner, tmp_path, changes, expected):
    model, folder = find_model(str(learner)), StudyFolder(tmp_path)
    recipe = study_recipe(model, folder, "active", 80_000, None, changes)
    assert (recipe.train.tokens, recipe.data.seq_len, recipe.train.batch_size) == expected


def test_without_a_quiz_the_questions_are_labelled_and_kept_from_training(
    cli, learner, documents, server, tmp_path, material
):
    out = tmp_path / "out"
    command = ["study", learner, documents, "--out", out, "--tokens=300", "--writer", server.url]
    outcome = cli(*command, "--method=questions")
    assert "2 questions" in outcome.out
    assert "The questions are model-written" in outcome.out
    assert "The questions are model-written" in (out / "report.html").read_text()
    assert "In which year" in (out / "model-written-quiz.jsonl").read_text()
    assert "In which year" not in str(material("questions"))

    (choices := tmp_path / "choices.csv").write_text("question,A,B,answer\nDepth?,214,9,A\n")
    result = cli(*command, "--method=questions", "--quiz", choices, "--json").json
    assert (result["quiz"]["questions"], result["quiz"]["model_written"]) == (1, False)
    assert result["before"]["recall_interval"] == list(wilson(result["before"]["recall"], 1))
    named = cli(*command, "--method=questions", "--quiz", out / "model-written-quiz.jsonl")
    assert "The questions are model-written" in named.out
    assert len(list(out.glob("campaign/runs/*"))) == 1


def test_a_writer_without_questions_leaves_recall_unscored(cli, learner, documents, server):
    server.answer = lambda _: completion("No.")
    command = ["study", learner, documents, "--out", documents / "out", "--writer", server.url]
    outcome = cli(*command, "--method=repeat", "--tokens=1")
    assert (outcome.code, "Recall was not scored" in outcome.out) == (0, True)


@pytest.mark.parametrize(("right", "count"), [(0, 48), (7, 48), (3, 3)])
def test_the_interval_is_scipys(right, count):
    theirs = binomtest(right, count).proportion_ci(method="wilson")
    assert wilson(right, count) == pytest.approx(tuple(theirs), abs=1e-12)


@pytest.mark.acceptance
@pytest.mark.timeout(3600)
def test_smollm2_studies_invented_subjects(cli, tmp_path, capsys):
    """The figures of docs/study.md. No gain is asserted: there is none to promise at this size."""
    documents, quiz = write_subjects(tmp_path)
    methods = [f"--method={name}" for name in ("active", "paraphrase", "questions", "repeat")]
    flags = ["--quiz", quiz, "--tokens=8K", "--max-tokens=256", "--out", tmp_path / "out"]
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    result = cli("study", model, documents, *methods, *flags, "--json").json
    with capsys.disabled():
        print(describe(result))
    assert len({one["trained_tokens"] for one in result["methods"].values()}) == 1
    assert result["with_document"]["recall_interval"][0] > result["before"]["recall_interval"][1]
    assert all(one["recall"] is not None for one in result["methods"].values())
    assert (tmp_path / "out/report.html").exists()
