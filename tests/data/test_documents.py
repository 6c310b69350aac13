import gzip
import json
from unittest import mock

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.corpora import prose, write_jsonl
from treadle.data.inputs import expand_paths
from treadle.data.preparing.documents import read_passages, read_records, text_files
from treadle.data.preparing.passages import cut_document
from treadle.data.survey import survey
from treadle.errors import InputError
from treadle.tables import json_rows
from treadle.tables.formats import ReadOptions

TEXTS = ["First, café.", "Second\nhas two lines."]
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(), st.lists
)


def read_documents(inputs):
    return [passage.text for passage in read_passages(text_files(survey(inputs)))]


def test_every_format_gives_the_same_documents(tmp_path):
    lines = write_jsonl(tmp_path / "a.jsonl", TEXTS).read_bytes()
    (tmp_path / "c4.json.gz").write_bytes(gzip.compress(lines))
    with pyarrow.output_stream(str(tmp_path / "a.jsonl.zst")) as file:
        file.write(lines)
    pyarrow.parquet.write_table(pyarrow.table({"content": TEXTS}), tmp_path / "a.parquet")
    (tmp_path / "a.json").write_text(json.dumps([{"text": text} for text in TEXTS], indent=1))
    for path in tmp_path.iterdir():
        assert read_documents([path]) == TEXTS, path
    assert read_documents([tmp_path]) == TEXTS * 5


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_reads_alike_however_it_was_saved(encoding, tmp_path):
    (tmp_path / "a.txt").write_bytes("Un café,\r\ns’il vous plaît.\r\n".encode(encoding))
    assert read_documents([tmp_path / "a.txt"]) == ["Un café,\ns’il vous plaît.\n"]


def test_stray_bytes_and_half_characters_do_not_stop_a_corpus(tmp_path, capsys):
    (tmp_path / "a.txt").write_bytes(
        "織機織機織機 ".encode() + b"\xff! And a NUL, as some exports leave:\0"
    )
    (tmp_path / "b.jsonl").write_text('{"text": "a\\ud83d"}\n{"text": null}\n{"text": " "}\n')
    assert read_documents([tmp_path]) == [
        "織機織機織機 \ufffd! And a NUL, as some exports leave:\0",
        "a\ufffd",
    ]
    assert "1 damaged" in capsys.readouterr().err


def test_a_source_tree_is_text_without_its_hidden_and_binary_files(tmp_path):
    files = {"a.py": "pass", "b.rst": "Title", "c/d.md": "# d", "package.json": '{"name": "x"}'}
    for name, text in {
        **files,
        ".git/config": "x",
        "__pycache__/a.pyc": "x",
        "e.png": "\0",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "c" / "loop").symlink_to(tmp_path)
    assert read_documents([tmp_path]) == list(files.values())
    with pytest.raises(InputError, match="is not text"):
        read_documents([tmp_path / "e.png"])


def test_globs_work_below_odd_names_and_list_a_file_once(tmp_path):
    folder = tmp_path / "it's [1] données"
    paths = [write_jsonl(folder / name, TEXTS) for name in ("a.jsonl", "sub/b.jsonl")]
    assert expand_paths([folder / "**/*.jsonl", paths[0]]) == paths
    with pytest.raises(InputError, match="matches no file"):
        expand_paths([folder / "*.txt"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"body": "b"}', "no field 'text', only 'body'"),
        ("{", "not valid"),
        ('{"text": []}', "list"),
    ],
)
def test_a_bad_record_is_named_by_its_line(line, message, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n' + line)
    with pytest.raises(InputError, match=f"a.jsonl, line 2: .*{message}"):
        read_documents([tmp_path])


def test_a_mistyped_field_does_not_turn_tables_into_plain_text(tmp_path, cli):
    for name in "ab":
        (tmp_path / f"{name}.csv").write_text("id,body\n1,Some text.\n")
    assert cli("inspect", tmp_path, "--field", "body", "--json").json["count"] == 2
    refused = cli("inspect", tmp_path, "--field", "bdy")
    assert (refused.code, "no field 'bdy', only 'id', 'body'" in refused.err) == (2, True)


@given(
    rows=st.lists(st.dictionaries(st.text(max_size=3), JSON_VALUES, max_size=3), max_size=6),
    indent=st.sampled_from([None, 0, 2]),
    chunk=st.integers(1, 40),
)
def test_an_array_reads_alike_wherever_its_chunks_end(tmp_path_factory, rows, indent, chunk):
    path = tmp_path_factory.mktemp("array") / "a.json"
    path.write_text(json.dumps(rows, indent=indent).replace("[", "[\n", 1))
    with mock.patch.object(json_rows, "_CHUNK", chunk):
        assert [row for _, _, row in json_rows.read_json_rows(path)] == rows


def test_records_keep_their_other_fields(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"body": "b", "score": 3}')
    options = ReadOptions("body")
    [document] = read_records(text_files(survey([tmp_path], options)), options)
    assert (document.text, document.record["score"]) == ("b", 3)


@settings(max_examples=15)
@given(size=st.integers(1000, 200_000), text=st.sampled_from([prose(2500), "織" * 150_000]))
def test_passages_do_not_depend_on_how_the_text_arrives(size, text):
    passages = list(cut_document(text[at : at + size] for at in range(0, len(text), size)))
    assert passages == list(cut_document([text]))
    assert "".join(passage.text for passage in passages) == text
    middle = [False] * (len(passages) - 1)
    assert [p.opens for p in passages] == [p.closes for p in passages[::-1]] == [True, *middle]


def test_a_field_that_only_later_records_have_is_named(tmp_path, cli):
    (path := tmp_path / "a.jsonl").write_text('{"text": "a"}\n{"text": "", "body": "b"}\n')
    assert "Not read: 'body'." in cli("inspect", path).err
