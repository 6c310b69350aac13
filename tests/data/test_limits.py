"""Each limit of docs/limits.md: what lies past it is refused by name, in little memory."""

import gzip
import json
import re
import tracemalloc
import zipfile

import openpyxl
import pytest

from support.corpora import BYTES
from support.paths import ROOT
from support.questions import chat, write_csv, write_jsonl
from treadle.data.examples.reading import read_examples
from treadle.data.examples.values import parse_cell
from treadle.errors import InputError
from treadle.importers.detect import read_recipe
from treadle.recipe.data import SourceSpec
from treadle.recipe.yaml_files import read_yaml
from treadle.tables.records import read_table
from treadle.text.chat import prompt_ids
from treadle.text.tokenizer import load_tokenizer

MIB = 1 << 20
PAGE = (ROOT / "docs/limits.md").read_text()
SHEET = "xl/worksheets/sheet1.xml"


def text(content):
    return lambda path: path.write_text(content)


def hole(size):
    def write(path):
        with path.open("wb") as file:
            file.truncate(size)

    return write


def gibibyte(start, repeated):
    """Compressed, in a file of one or two megabytes."""
    return lambda path: path.write_bytes(
        gzip.compress(start) + gzip.compress(repeated * (MIB // len(repeated))) * 1024
    )


def workbook(rows, before="", stated_size=None):
    """One whose sheet holds a header and then these rows of XML."""

    def write(path):
        openpyxl.Workbook().save(path)
        with zipfile.ZipFile(path) as archive:
            parts = {name: archive.read(name) for name in archive.namelist()}
        namespace = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
        parts[SHEET] = (
            f'{before}<worksheet xmlns="{namespace}"><sheetData>'
            f'<row r="1">{cell("A1", "q")}{cell("B1", "a")}</row>{rows}</sheetData></worksheet>'
        )
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in parts.items():
                archive.writestr(name, content)
            if stated_size:
                archive.getinfo(SHEET).file_size = stated_size

    return write


def cell(name, content):
    return f'<c r="{name}" t="inlineStr"><is><t>{content}</t></is></c>'


def beside_a_tokenizer(path):
    BYTES.save(path.parent)
    return prompt_ids(load_tokenizer(path.parent), chat("Hello"))


LAUGHS = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9 if n else 1}]\n" for n in range(20))
LONG_ALIAS = f"a: &a {'x' * 100_000}\nb: [{'*a,' * 20_000}]"
PASTE = "dump_dir: a steps: 1 model: dim: 8 " + "seed: 1 " * 2000
CASES = {
    "large.yaml": (hole(1 << 40), read_yaml, "2 MiB"),
    "deep.yaml": (text("a:\n " + "- " * 100_000), read_yaml, "32 levels"),
    "aliases.yaml": (text(LAUGHS), read_yaml, "50,000 values"),
    "repeated text.yaml": (text(LONG_ALIAS), read_yaml, "50,000 values"),
    "large.json": (hole(1 << 40), read_recipe, "32 MiB"),
    "deep.json": (text('{"a":' * 100_000), read_recipe, "32 levels"),
    "many.json": (text(f"[{'1,' * 2_000_000}1]"), read_recipe, "500,000 values"),
    "paste.txt": (text(PASTE), read_recipe, "2,000 keys"),
    "line.csv.gz": (gibibyte(b"q,a\n", b"x"), read_table, "16,777,216 characters"),
    "cell.csv": (
        text('q,a\nx,"' + f"{'x' * 1023}\n" * 17_000),
        read_table,
        "16,777,216 characters",
    ),
    "wide.csv": (text("q,a\nx,y\nx" + "," * 20_000), read_table, "16,384 cells"),
    "line.jsonl.gz": (gibibyte(b'{"q": "', b"x"), read_table, "67,108,864 characters"),
    "item.json.gz": (gibibyte(b'[\n{"q": "', b"x"), read_table, "67,108,864 characters"),
    "object.json.gz": (gibibyte(b'{"data": [\n', b"{},\n"), read_table, "67,108,864 characters"),
    "deep.jsonl": (text('{"a":' * 65 + "1" + "}" * 65), read_table, "64 levels"),
    "deeper.json": (text("[" * MIB), read_table, "64 levels"),
    "packed.xlsx": (workbook("", stated_size=1 << 31), read_table, "1,024 MiB"),
    "tokenizer.model": (hole(1 << 40), load_tokenizer, "256 MiB"),
    "config.json": (hole(1 << 40), beside_a_tokenizer, "1,024 MiB"),
    "chat_template.jinja": (text("x" * 200_001), beside_a_tokenizer, "200,000 characters"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_file_past_a_limit_is_refused_in_little_memory(name, tmp_path):
    write, read, limit = CASES[name]
    write(tmp_path / name)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=re.escape(limit)):
            read(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 256 * MIB
    finally:
        tracemalloc.stop()
    assert limit in PAGE


@pytest.mark.parametrize("numbers", [[2_000_000_000], range(2, 5000)], ids=["rows", "cells"])
def test_a_sheet_of_too_many_rows_or_cells_is_refused(numbers, tmp_path):
    rows = "".join(f'<row r="{n}"><c r="XFD{n}"/></row>' for n in numbers)
    workbook(rows)(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match="1,048,576 rows or 16,777,216 cells"):
        read_table(tmp_path / "a.xlsx")


def test_a_stray_cell_in_a_sheets_last_corner_does_no_harm(tmp_path):
    rows = f'<row r="2">{cell("A2", "x")}{cell("B2", "y")}</row>'
    workbook(f'{rows}<row r="1048576">{cell("XFD1048576", "oops")}</row>')(tmp_path / "a.xlsx")
    reading = read_examples(SourceSpec(path=str(tmp_path / "a.xlsx")))
    assert [example.messages for example in reading.examples] == [chat("x", "y")]


def test_xml_entities_that_multiply_are_refused(tmp_path):
    entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10 if n else "ha"}">' for n in range(12))
    rows = f'<row r="2">{cell("A2", "&e12;")}</row>'
    workbook(rows, before=f"<!DOCTYPE worksheet [{entities}]>")(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match="not a readable xlsx"):
        read_table(tmp_path / "a.xlsx")


def test_an_endless_chat_is_left_out_and_listed(tmp_path, cli):
    rows = [{"messages": chat(*"qa" * pairs)} for pairs in (500, 501)]
    found = cli("inspect", write_jsonl(tmp_path / "a.jsonl", rows), "--json").json
    assert (found["count"], found["empty"][0]["rows"]) == (1, [2])
    assert "1,000 messages" in found["empty"][0]["reason"]


def test_a_huge_or_deep_list_in_a_cell_stays_text():
    assert parse_cell(repr(["x" * 262_140])) == ["x" * 262_140]
    for content in (repr(["x" * 262_141]), "[" * 65 + "]" * 65):
        assert parse_cell(content) == content


def test_a_book_in_one_cell_is_within_the_limits(tmp_path):
    book = 'She said, "No."\n' * 300_000
    (tmp_path / "a.json").write_text(json.dumps([{"text": book.strip()}], indent=1))
    for path in (tmp_path / "a.json", write_csv(tmp_path / "a.csv", [(1, book)], ("id", "text"))):
        assert read_table(path).records[0].values["text"] == book.strip()
