"""Documents as people save them."""

import json
import re
from contextlib import closing
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from treadle.errors import InputError
from treadle.study.documents import read_documents
from treadle.study.passages import Passages, cut

TITLE, FACT = "Lac Vorrin", "Édda mapped the lake’s floor in 1873, at a café near the fjord."


def read(path):
    return list(read_documents([(path, path.name)]))


def save_word(path):
    import docx

    document = docx.Document()
    document.add_heading(TITLE, 0)
    document.add_paragraph(FACT[:9]).add_run(FACT[9:]).bold = True
    cells = document.add_table(1, 2).rows[0].cells
    cells[0].text, cells[1].text = "Depth", "214"
    document.save(path)


def save_pdf(path, lines=(TITLE, FACT)):
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure()
    for number, line in enumerate(lines):
        figure.text(0, 0.9 - number / 10, line)
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(path, format="pdf")


PAGE = (
    f"<html><title>{TITLE} | Site</title><style>p {{}}</style><body><nav>Home</nav><h1>{TITLE}</h1>"
    f"<script>track()</script><p>&Eacute;dda <a href='x'>mapped</a>\n  {FACT[12:]}</p></body>"
)
FORMS = {
    "a.txt": f"{TITLE}\r\n\r\n{FACT}\r\n".encode("utf-16"),
    "a.md": f"\ufeff# {TITLE}\n\n{FACT}".encode(),
    "front.md": f"---\ntitle: '{TITLE}'\ndraft: true\n---\n{FACT}".encode(),
    "Lac_Vorrin.txt": FACT.encode(),
    "a.html": PAGE.encode(),
    "saved": PAGE.encode(),
    "a.jsonl": json.dumps({"title": TITLE, "text": FACT}).encode(),
    "a.docx": save_word,
    "a.PDF": save_pdf,
}


@pytest.mark.parametrize("name", FORMS)
def test_every_format_gives_the_subject_and_the_text_alone(tmp_path, name):
    form = FORMS[name]
    form(tmp_path / name) if callable(form) else (tmp_path / name).write_bytes(form)
    (document,) = read(tmp_path / name)
    assert document.subject == TITLE
    text, _, table = document.text.partition("\n\n|")
    assert text.removeprefix("# ").removeprefix(TITLE).strip() == FACT
    assert table.startswith(" Depth | 214") == (name == "a.docx")


def test_a_page_keeps_every_main_part_and_its_title_beside_a_logo(tmp_path):
    parts = "<h1><img src='logo.png'></h1><main>Deep.</main><main>Cold.</main>"
    (tmp_path / "a.html").write_text(f"<title>{TITLE}</title>{parts}")
    (document,) = read(tmp_path / "a.html")
    assert (document.subject, re.findall(r"\w+", document.text)) == (TITLE, ["Deep", "Cold"])


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("README.md", "[![CI](a.svg)](b) ![logo](c.png)\n\n# Lac Vorrin"),
        ("README.md", "<!-- Generated.\nDo not edit -->\n# **[Lac Vorrin](url)** {#top}"),
        ("README.md", '<p><img src="a.png"></p>\n<h1 align="center">\n  Lac Vorrin\n</h1>'),
        ("index.rst", ".. _lake:\n\n==========\nLac Vorrin\n=========="),
        ("print.txt", "Page 1 of 3\n\nLac Vorrin"),
        ("Lac_Vorrin.md", "```sh\n# install\n```"),
        ("Lac_Vorrin.md", "| Depth | 214 |\n|---|---|"),
    ],
)
def test_the_subject_is_not_what_stands_around_the_title(tmp_path, name, start):
    (tmp_path / name).write_text(text := f"{start}\n\n{FACT}")
    assert [(one.subject, one.text) for one in read(tmp_path / name)] == [(TITLE, text)]


def test_files_of_one_title_are_told_apart_but_not_copies_or_rows(tmp_path):
    files = {
        "acme.md": "# Overview\nIt pays 3.",
        "bolt/index.md": "# Overview\nIt pays 4.",
        "lake.md": "# Lake\nDeep.",
        "lake copy.md": "# Lake\nDeep.",
        "rows.csv": "title,text\nMill,It grinds.\nMill,It is old.\n",
    }
    (tmp_path / "bolt").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    documents = read_documents((tmp_path / name, name) for name in files)
    with closing(Passages(documents, SimpleNamespace(encode=str.split))) as passages:
        subjects = [one.subject for one in passages]
    assert subjects == ["Overview (acme)", "Overview (bolt index)", "Lake", "Mill", "Mill"]


def test_words_that_a_pdf_breaks_are_joined(tmp_path):
    lines = ["The archi-", "tect Jean-", "Luc is well-", "known, well-known in 1871-", "1902."]
    save_pdf(tmp_path / "a.pdf", lines)
    (document,) = read(tmp_path / "a.pdf")
    assert document.text == "The architect Jean-Luc is well-known, well-known in 1871-\n1902."


def test_rows_without_a_title_are_named_by_their_first_words(tmp_path):
    (tmp_path / "train.jsonl").write_text('{"text": "Vorrin is a lake. Deep."}\n{"text": "B"}\n')
    named = [(one.name, one.subject) for one in read(tmp_path / "train.jsonl")]
    assert named == [("train.jsonl:1", "Vorrin is a lake"), ("train.jsonl:2", "B")]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("a.pdf", "damaged"), ("a.docx", "damaged"), ("a.doc", "Save it as"), ("scan.pdf", "OCR")],
)
def test_a_document_that_cannot_be_read_is_refused_with_the_cause(tmp_path, name, cause):
    (tmp_path / name).write_bytes(b"%PDF-1.4\0" if name == "a.pdf" else b"\xd0\xcf\x11\xe0\0")
    if name == "scan.pdf":
        save_pdf(tmp_path / name, lines=())
    with pytest.raises(InputError, match=cause):
        read(tmp_path / name)


def test_what_is_no_document_is_named_and_never_sent(write, server, documents):
    (documents / "photo.png").write_bytes(b"\x89PNG\0\0")
    (documents / "old-quiz.csv").write_text("question,answer\nHow deep?,214\n")
    outcome = write()
    assert outcome.json["documents"] == 2
    assert "old-quiz.csv, photo.png" in outcome.err
    assert "How deep?" not in str(server.requests)


@given(st.lists(st.sampled_from(["word", " ", ". ", "\n", "\n\n", "\n# ", "湖。", "é" * 40])))
def test_cutting_loses_nothing_and_keeps_the_limit(parts):
    passages = list(cut("".join(parts), 50))
    assert "".join("".join(passages).split()) == "".join("".join(parts).split())
    assert all(0 < len(passage.encode()) <= 50 for passage in passages)


def test_cuts_fall_before_headings_and_after_sentences():
    first, second = "# A\n\nIt is short.", "# B\n\nIt is\nlonger, e.g. by this."
    text = f"{first}\n\n{second} And it goes\non for a while."
    assert list(cut(text, 45)) == [first, second, "And it goes\non for a while."]
