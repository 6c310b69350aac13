"""An engineer takes a spreadsheet of questions to a model in llama.cpp, by commands alone."""

import csv
import io
import json
import shutil

import openpyxl
import pytest

from support.models import llama_cpp_reply
from support.questions import write_csv, write_model
from treadle.cli.main import main

HOSTILE = "<script>alert(1)</script> $(id) é"
ROWS = [
    ("Which agent?", "007"),
    ("Opening hours?", "Mon-Fri\n9; to 5"),
    ("Blank?", ""),
    ("Refund?", "Yes"),
    ("refund ?", "No"),
    ("Manual?", "Page. " * 200),
    *((f"=SUM(A{number}) {HOSTILE}", "Call us.") for number in range(20) for _ in range(2)),
]


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    folder = tmp_path_factory.mktemp("day") / 'Zoë\'s [Q4] "FAQ" *'
    folder.mkdir()
    write_model(folder / "base")
    header = ("Question", "Answer")
    write_csv(folder / "faq.csv", ROWS, header, "utf-8-sig", delimiter=";")
    workbook = openpyxl.Workbook()
    for number, row in enumerate([header, *ROWS], 1):
        workbook.active.append([cell or None for cell in row])
        workbook.active.cell(number, 1).data_type = "s"  # As a cell that is formatted as text.
    workbook.save(folder / "faq.xlsx")
    return folder


@pytest.fixture(scope="module")
def run(desk):
    # A random model of this size needs a higher rate than a trained one, and more steps.
    changes = ["optimizer.lr=5e-3", "train.steps=120", "data.seq_len=128", "train.precision=fp32"]
    command = ["finetune", desk / "base", desk / "faq.xlsx", *changes, "--out", desk / "run"]
    assert main(list(map(str, command))) == 0
    return desk / "run"


@pytest.mark.parametrize("name", ["faq.csv", "faq.xlsx"])
def test_the_check_lists_rows_by_the_spreadsheets_numbers(name, desk, cli):
    shown = cli("inspect", desk / name, "--model", desk / "base").out
    assert "[[007<|endoftext|>]]" in shown
    assert "[[Mon-Fri\n9; to 5<|endoftext|>]]" in shown
    assert "Empty: 1\n  row 4: the answer is empty" in shown
    assert "Conflicting: 1\n  rows 5, 6: different answers" in shown
    assert "Overlong: 1\n  row 7: " in shown


def test_the_check_finds_overlong_only_what_finetune_would_cut(desk, tmp_path, cli):
    longer = shutil.copytree(desk / "base", tmp_path / "longer")
    config = json.loads((longer / "config.json").read_text())
    (longer / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2048}))
    assert cli("inspect", desk / "faq.csv", "--model", longer, "--json").json["overlong"] == []


def test_an_old_workbook_gets_the_formats_to_save_it_in(tmp_path, cli):
    (tmp_path / "faq.xls").write_bytes(b"\xd0\xcf\x11\xe0" + bytes(500))
    assert "Save it as one of xlsx and CSV" in cli("inspect", tmp_path / "faq.xls").err


def test_a_tenth_is_held_out_with_all_its_repeats(run):
    lines = (run / "held_out.jsonl").read_text("utf-8").splitlines()
    asked = [json.loads(line)["messages"][0]["content"] for line in lines]
    assert len(asked) == 4
    assert all(asked.count(q) == [question for question, _ in ROWS].count(q) for q in asked)


def test_the_answers_from_before_and_after_stay_text(run):
    with (run / "answers.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = [row for row in csv.DictReader(file) if HOSTILE in row["question"]]
    assert rows
    for row in rows:
        assert row["question"] == "'" + ROWS[int(row["row"]) - 2][0]
        assert row["before"] != row["after"] == "Call us."
    page = (run / "report.html").read_text("utf-8")
    assert "<script>alert" not in page
    assert "&lt;script&gt;alert(1)&lt;/script&gt; $(id)" in page


def test_the_tuned_model_scores_above_its_base(desk, run, cli):
    def score(model):
        options = ["--task", f"faq={run}/held_out.jsonl", "--per-example", desk / "scores.csv"]
        return cli("eval", model, *options, "--json").json["faq"]["exact_match"]

    assert score(desk / "base") == 0
    assert score(run) >= 0.5
    with (desk / "scores.csv").open(encoding="utf-8-sig", newline="") as file:
        assert not any(cell.startswith("=") for row in csv.reader(file) for cell in row)


def test_chat_and_the_hugging_face_export(desk, run, cli, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(ROWS[-1][0]))
    assert cli("chat", run).out == "Call us.\n"
    exported = cli("export", run, "--format", "hf", "--out", desk / "hf", "--verify", "--json").json
    assert exported["verified"] is True


@pytest.mark.external
def test_the_gguf_file_keeps_its_template_and_stops(desk, run, cli):
    options = ["--format", "gguf", "--type", "Q4_0", "--out", desk / "faq.gguf", "--verify"]
    exported = cli("export", run, *options, "--json").json
    assert llama_cpp_reply(desk / "faq.gguf", ROWS[-1][0]) == "Call us."
    assert exported["verified"] is True
