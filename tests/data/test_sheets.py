"""A workbook is read as its user sees it."""

import openpyxl
import pytest

from support.questions import chat
from treadle.data.examples.reading import read_examples
from treadle.recipe.data import SourceSpec


@pytest.fixture
def path(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Only a remark"])
    sheets = {
        "Work": [
            ["Title"],
            ["question", "answer", "old"],
            ["A?", "Both.", "x"],
            ["B?"],
            ["C?", "No."],
        ],
        "Family": [["question", "answer"], ["D?", "Yes."], ["F?", "=1+1"]],
        "Draft": [["question", "answer"], ["E?", "Perhaps."]],
    }
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook["Work"].merge_cells("A1:C1")
    workbook["Work"].merge_cells("B3:B4")
    workbook["Work"].row_dimensions[5].hidden = True
    workbook["Work"].column_dimensions["C"].hidden = True
    workbook["Draft"].sheet_state = "hidden"
    workbook.save(tmp_path / "qa.xlsx")
    return str(tmp_path / "qa.xlsx")


def chats(path, **keys):
    return [example.messages for example in read_examples(SourceSpec(path=path, **keys)).examples]


def test_merged_cells_fill_their_rows_and_what_is_hidden_is_named(path, cli):
    assert chats(path) == [chat("A?", "Both."), chat("B?", "Both."), chat("D?", "Yes.")]
    for _ in range(2):
        told = cli("inspect", path).err
        for words in ("(hidden rows): 5.", "(hidden columns): C.", "and not 'Sheet', 'Draft'"):
            assert words in told
        assert "without a saved result, which read as empty: B3." in told


def test_a_sheet_can_be_chosen(path, cli):
    assert chats(path, sheet="family") == [chat("D?", "Yes.")]
    assert chats(path, sheet="Draft") == [chat("E?", "Perhaps.")]
    assert "no sheet 'Famly', only 'Sheet', 'Work'" in cli("inspect", path, "--sheet", "Famly").err


def test_cells_without_a_heading_are_named(tmp_path, cli):
    workbook = openpyxl.Workbook()
    for row in (["question", None, "answer"], ["A?", "x", "Yes."], ["B?", None, "No.", "Or so."]):
        workbook.active.append(row)
    workbook.save(path := str(tmp_path / "qa.xlsx"))
    assert chats(path) == [chat("A?", "Yes."), chat("B?", "No.")]
    assert "(columns without a heading): 2, 4." in cli("inspect", path).err
