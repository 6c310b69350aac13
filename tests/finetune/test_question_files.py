import csv
import datetime
import gzip
import json

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.questions import PAIRS, chat, write_csv, write_jsonl
from treadle.data.examples.reading import holds_examples, read_examples
from treadle.errors import InputError
from treadle.recipe.data import SourceSpec
from treadle.tables.cells import trim
from treadle.tables.records import read_table

CLEAN = [chat(*pair) for pair in PAIRS]
OBJECTS = [{"question": question, "answer": answer} for question, answer in PAIRS]


def read(path, **keys):
    return read_examples(SourceSpec(path=str(path), **keys))


def chats(path, **keys):
    return [example.messages for example in read(path, **keys).examples]


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_separators_and_encodings(tmp_path, delimiter, encoding):
    path = write_csv(tmp_path / "qa.csv", PAIRS, encoding=encoding, delimiter=delimiter)
    assert chats(path) == CLEAN


@pytest.mark.parametrize(
    ("encoding", "pair"),
    [
        ("cp1252", ("Wie groß ist die Tür?", "„Zwölf“ Fuß – für 5 €")),
        ("cp1252", ("¿Qué año es?", "Mañana, señor")),
        ("cp1254", ("Sözleşme nasıl feshedilir?", "Yazılı bildirim gereği doğar.")),
        ("cp1250", ("Gdzie są książki?", "Leżą na półce w Łodzi.")),
        ("cp1250", ("Kde je řeka?", "Teče přes město.")),
        ("cp1251", ("Где находится столица России?", "Столица России находится в Москве.")),
        ("cp1253", ("Ποια είναι η πρωτεύουσα της Ελλάδας;", "Η πρωτεύουσα είναι η Αθήνα.")),
        ("cp932", ("日本の首都はどこですか", "日本の首都は東京です。")),
        ("gbk", ("如何重置我的密码？", "请在设置页面点击忘记密码，然后按照邮件中的说明操作。")),
        (
            "cp949",
            (
                "비밀번호를 어떻게 다시 설정하나요",
                "설정 화면에서 비밀번호 찾기를 누르고 메일의 안내에 따라 진행하시기 바랍니다.",
            ),
        ),
    ],
)
def test_windows_code_pages_are_read_and_named(tmp_path, capsys, encoding, pair):
    assert chats(write_csv(tmp_path / "qa.csv", [pair], encoding=encoding)) == [chat(*pair)]
    assert "name its `encoding`" in capsys.readouterr().err


def test_rows_have_the_numbers_that_the_spreadsheet_shows(tmp_path):
    above = [["Help desk, 2024"], ["Exported by", "the web form"], []]
    rows = [*above, [" QUESTION ", "Answer:"], *PAIRS[:3], [], ["", ""], ["Blank?", ""], PAIRS[3]]
    semicolons = write_csv(tmp_path / "qa.csv", rows[1:], header=rows[0], delimiter=";")
    workbook = write_workbook(tmp_path / "qa.xlsx", Notes=[["Read me", "first"]], Data=rows)
    for reading in (read(semicolons), read(workbook)):
        assert [example.messages for example in reading.examples] == CLEAN
        assert [example.place.number for example in reading.examples] == [5, 6, 7, 11]
        assert [(p.number, why) for p, why in reading.unusable] == [(10, "the answer is empty")]


def test_workbook_cells_read_as_they_are_shown(tmp_path):
    cells = [(7, "000"), (7.0, "General"), (0.1 + 0.2, "General"), (0.125, "0.0%")]
    cells += [(1234.5, "#,##0.00"), (datetime.date(2024, 1, 2), "d/m/yy"), (True, "General")]
    workbook = openpyxl.Workbook()
    workbook.active.append(["q", "a"])
    for row, (value, number_format) in enumerate(cells, 2):
        workbook.active.append(["?", value])
        workbook.active.cell(row, 2).number_format = number_format
    workbook.save(tmp_path / "qa.xlsx")
    shown = ["007", "7", "0.3", "12.5%", "1,234.50", "2024-01-02", "TRUE"]
    assert [turns[1]["content"] for turns in chats(tmp_path / "qa.xlsx")] == shown


def test_json_and_parquet_give_the_same_examples(tmp_path):
    (tmp_path / "array.jsonl").write_text(json.dumps(OBJECTS, indent=2), "utf-16")
    (tmp_path / "wrapped.json").write_text(json.dumps({"version": 1, "data": OBJECTS}))
    lines = write_jsonl(tmp_path / "lines.JSON", OBJECTS)
    (tmp_path / "packed.jsonl.gz").write_bytes(gzip.compress(lines.read_bytes()))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(OBJECTS), tmp_path / "qa.parquet")
    for path in tmp_path.iterdir():
        assert holds_examples(SourceSpec(path=str(path)))
        assert chats(path) == CLEAN
    assert chats(tmp_path, limit=6) == CLEAN + CLEAN[:2]


def test_a_missing_value_is_never_text(tmp_path):
    answers = [None, float("nan"), " ", "#N/A", "\ud83d", 0]
    rows = [{"question": "?"}] + [{"question": "?", "answer": answer} for answer in answers]
    reading = read(write_jsonl(tmp_path / "qa.jsonl", rows))
    assert [example.messages for example in reading.examples] == [chat("?", "0")]
    assert [place.number for place, _ in reading.unusable] == [1, 2, 3, 4, 5, 6]


SYSTEM = [{"role": "system", "content": "S"}]
SHAREGPT = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]


@pytest.mark.parametrize(
    ("row", "keys", "expected"),
    [
        ({"Context": "C", "Question": "Q", "ANSWER": "A"}, {}, chat("C\n\nQ", "A")),
        ({"question": "Q", "answer": "A", "System Prompt": "S"}, {}, SYSTEM + chat("Q", "A")),
        ({"instruction": "Q", "input": "I", "output": "A", "text": ""}, {}, chat("Q\n\nI", "A")),
        ({"instruction": "Q", "input": "", "output": "A"}, {}, chat("Q", "A")),
        ({"input": "Q", "output": "A"}, {}, chat("Q", "A")),
        ({"prompt": "Q", "response": "    a\n    b\n"}, {}, chat("Q", "    a\n    b")),
        ({"prompt": chat("Q"), "completion": chat("", "A")[1:]}, {}, chat("Q", "A")),
        ({"question": "Q", "answers": {"text": ["A", "B"]}}, {}, chat("Q", "A")),
        ({"messages": SYSTEM + chat("Q", "A", "R", "B")}, {}, SYSTEM + chat("Q", "A", "R", "B")),
        ({"messages": chat("Q", "A", "Unanswered")}, {}, chat("Q", "A")),
        ({"messages": repr(chat("Q", "A"))}, {}, chat("Q", "A")),
        ({"conversations": SHAREGPT, "system": "S"}, {}, SYSTEM + chat("Q", "A")),
        ({"Soru": "Q", "Cevap": "A"}, {"question": "soru", "answer": "cevap"}, chat("Q", "A")),
        ({"answer": "Q", "output": "A"}, {"question": "answer"}, chat("Q", "A")),
    ],
)
def test_layouts(tmp_path, row, keys, expected):
    assert chats(write_jsonl(tmp_path / "qa.jsonl", [row]), **keys) == [expected]


def test_text_is_not_taken_for_examples(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Write", "text": "Once"}])
    assert not holds_examples(SourceSpec(path=str(path)))
    path = write_jsonl(tmp_path / "b.jsonl", OBJECTS)
    assert not holds_examples(SourceSpec(path=str(path), field="answer"))


def test_a_replacement_character_is_valid_utf8(tmp_path):
    assert chats(write_csv(tmp_path / "qa.csv", [("\ufffd", "a")])) == [chat("\ufffd", "a")]


def test_an_unnamed_first_column_is_the_index(tmp_path):
    table = read_table(write_csv(tmp_path / "t.csv", [("7", "x", "y")], header=("", "a", "b")))
    assert table.records[0].values == {"index": "7", "a": "x", "b": "y"}


def test_quotes_are_text_in_a_plain_tsv(tmp_path):
    (tmp_path / "qa.tsv").write_text('question\tanswer\n"Hi" means?\t"Hello\nb\tc\n')
    assert chats(tmp_path / "qa.tsv") == [chat('"Hi" means?', '"Hello'), chat("b", "c")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"Frage;Antwort\nx;y\n", r"'Frage', 'Antwort'.*--question COLUMN and --answer"),
        ("a.csv", b"question,answer\nx,y\nx,well, no\n", "row 3 has 3 cells"),
        ("a.csv", b'question,answer\nx,y\nx,"open\nx,y\n', "row 3: a cell opens a quote"),
        ("a.csv", b"question,answer\n", "has no rows"),
        ("a.csv", b"", "has no rows"),
        ("a.csv", "q,a\néééééé,y\n".encode() + b"caf\xe9,y\n", "changes its encoding near.*caf"),
        ("a.csv", b"q,a\n\0\0\1\0\0\xff\0", "Name its `encoding`"),
        ("a.csv", b"PK\x03\x04", "is not text"),
        ("a.xlsx", b"question,answer", "not a readable xlsx"),
        ("a.parquet", b"question,answer", "not a readable Parquet"),
        ("a.xls", b"", "Save it as one of"),
        ("a.jsonl", b'{"q": "x", "a": "y"}\n\n{"q": \n', "line 3: not valid JSON"),
        ("a.json", b"[1]", "item 1: expected an object"),
        ("a.json", b"[" * 100_000, "nested too deeply"),
    ],
    ids=range(14),
)
def test_a_faulty_file_is_refused_with_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


def test_a_named_column_must_exist(tmp_path):
    with pytest.raises(InputError, match=r"no column 'notes' for the context.*'question'"):
        read(write_csv(tmp_path / "qa.csv", PAIRS), context="notes")


@given(
    rows=st.lists(st.tuples(*[st.text('a0é,;|\t"\n ').map(trim).filter(bool)] * 2), max_size=5),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_written_table_reads_back(tmp_path_factory, rows, delimiter, quoting):
    rows = [(left.strip(), right.strip()) for left, right in rows]
    path = tmp_path_factory.mktemp("table") / "t.csv"
    table = read_table(write_csv(path, rows, delimiter=delimiter, quoting=quoting))
    assert [tuple(record.values.values()) for record in table.records] == rows
