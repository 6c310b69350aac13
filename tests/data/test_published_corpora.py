"""Corpora as they are published. Each file is read as what it is, named, or refused."""

import bz2
import gzip
import io
import json
import lzma
import tarfile
import zipfile

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from support.corpora import BYTES, corpus_of, documents_of, numbered, prepare, write_jsonl
from support.questions import PAIRS, chat, write_csv
from treadle.data.examples.reading import read_examples
from treadle.errors import InputError
from treadle.recipe.data import SourceSpec
from treadle.tables.records import read_table
from treadle.tables.text_files import zstd

TEXTS = numbered(5)
LINES = "".join(json.dumps({"id": n, "text": text}) + "\n" for n, text in enumerate(TEXTS)).encode()
CSV = "".join(f"{n},{text}\n" for n, text in [("id", "text"), *enumerate(TEXTS)]).encode()
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%b\nsize 123\n" % (b"a" * 64)
PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\1\0\0\0\1"


def packed(write):
    write(pyarrow.table({"text": TEXTS}), file := io.BytesIO())
    return file.getvalue()


def archive(kind):
    file = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(file, "w") as zipped:
            zipped.writestr("a.jsonl", LINES)
    else:
        with tarfile.open(fileobj=file, mode=kind) as tar:
            (entry := tarfile.TarInfo("a.jsonl")).size = len(LINES)
            tar.addfile(entry, io.BytesIO(LINES))
    return file.getvalue()


def long_window():
    options = {zstd.CompressionParameter.window_log: 31}
    compressor = zstd.ZstdCompressor(options=options | {zstd.CompressionParameter.hash_log: 10})
    frame = compressor.compress(LINES) + compressor.flush()
    assert frame[5] >> 3 == 31 - 10
    return frame


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def read(path, **keys):
    corpus = corpus_of({"a": {"path": path, **keys}}, validation_fraction=0)
    return documents_of(corpus.sources["a"]), "\n".join(corpus.summary)


PARQUET = packed(pyarrow.parquet.write_table)
SHARDS = {
    "part-0.jsonl.xz": lzma.compress(LINES),
    "part-0.jsonl.zstd": zstd.compress(LINES[:60]) + zstd.compress(LINES[60:]),
    "long.jsonl.zst": long_window(),
    "a.jsonl.lz4": pyarrow.compress(LINES, "lz4", asbytes=True),
    "a.jsonl.gz.1": gzip.compress(LINES),
    "unpacked.jsonl.gz": LINES,
    "packed.jsonl": bz2.compress(LINES),
    "train.jsonl-00000-of-00008": LINES,
    "train.json.003": LINES,
    "part-00000": LINES,
    "wiki_00.bz2": bz2.compress(LINES),
    "lines.txt": LINES,
    "a.jl": LINES,
    "array.dat": json.dumps([{"text": text} for text in TEXTS], indent=1),
    "train.csv-00000-of-00002.gz": gzip.compress(CSV),
    "a.parquet.gzip": PARQUET,
    "000000_0": PARQUET,
    "a.feather": packed(pyarrow.feather.write_feather),
}


@pytest.mark.parametrize("name", SHARDS)
def test_a_shard_is_read_under_its_real_name_and_its_notes_are_not(name, tmp_path):
    write(tmp_path, {name: SHARDS[name], "README.md": "# Card\n" * 500, "LICENSE": "Free."})
    for _ in range(2):
        texts, summary = read(tmp_path)
        assert texts == TEXTS
        assert "(notes): LICENSE, README.md." in summary


def test_a_cloned_repository(tmp_path):
    notes = {"README.md": "# Card", "load.py": "import datasets\n" * 500, "figure.png": POINTER}
    notes |= {
        "dataset_infos.json": '{"default": {}}',
        "sizes.json": '{"a": 1}',
        "data/_SUCCESS": "",
    }
    write(tmp_path, {**notes, ".gitattributes": "*", "data/train-00000-of-00001.parquet": PARQUET})
    texts, summary = read(tmp_path)
    assert texts == TEXTS
    assert [name for name in [*notes, ".gitattributes"] if name not in summary] == []
    write(tmp_path, {"data/test-00000-of-00001.parquet": PARQUET})
    with pytest.raises(InputError, match=r"would train on .*data/test-00000-of-00001\.parquet"):
        read(tmp_path)


def test_a_folder_from_save_to_disk(tmp_path):
    import datasets

    dataset = datasets.Dataset.from_dict({"text": TEXTS})
    datasets.DatasetDict(train=dataset, test=dataset).save_to_disk(
        tmp_path, num_shards={"train": 2}
    )
    datasets.load_from_disk(tmp_path / "train").map(lambda row: {"text": "changed"})
    assert list(tmp_path.glob("train/cache-*.arrow"))
    assert read(tmp_path / "train")[0] == TEXTS
    with pytest.raises(InputError, match="several splits"):
        read(tmp_path)
    (tmp_path / "train/data-00001-of-00002.arrow").unlink()
    with pytest.raises(InputError, match=r"00001-of-00002\.arrow is missing"):
        read(tmp_path / "train")
    rows = [{"question": question, "answer": answer} for question, answer in PAIRS]
    datasets.Dataset.from_list(rows).save_to_disk(tmp_path / "qa")
    found = read_examples(SourceSpec(path=str(tmp_path / "qa"))).examples
    assert [example.messages for example in found] == [chat(*pair) for pair in PAIRS]


REFUSED = {
    "a.parquet": (POINTER, "placeholder"),
    "a.txt": (POINTER, "placeholder"),
    "a.npy": (POINTER + b" " * (len(POINTER) % 2), "placeholder"),
    "b.txt": (b"/annex/objects/MD5E-s99--abc.txt\n", "placeholder"),
    "a.jsonl.dvc": (b"outs:\n- md5: abc\n", "placeholder"),
    "a.zip": (archive("zip"), "an archive"),
    "a.tar": (archive("w"), "an archive"),
    "a.tgz": (archive("w:gz"), "an archive"),
    "a.warc.wet.gz": (gzip.compress(b"WARC/1.0\r\nWARC-Type: conversion\r\n"), "a format that"),
    "a.tfrecord-00000-of-00002": (b"\x99" + b"\0" * 7 + LINES, "a format that"),
    "a.pdf": (b"%PDF-1.4\n", "a format that"),
    "a.dat": (bytes(range(256)), "not text"),
    "cut.jsonl.zst": (zstd.compress(LINES)[:-9], "Cannot read"),
    "part-00000": (LINES.replace(b'"text"', b'"body"'), "no field 'text'"),
    "a.json": (LINES.replace(b'"text"', b'"body"'), "no field 'text'"),
}


@pytest.mark.parametrize("name", REFUSED)
@pytest.mark.parametrize("beside", ["README.md", "z.txt"])
def test_what_cannot_be_read_is_refused_by_name(name, beside, tmp_path):
    content, message = REFUSED[name]
    with pytest.raises(InputError, match=message) as caught:
        read(write(tmp_path, {name: content, beside: "Some words."}))
    assert name in str(caught.value)


def test_notes_are_no_stand_in_for_data_but_are_text_in_a_tree_or_by_name(tmp_path):
    write(tmp_path, {"README.md": "Read me.", "cover.png": PNG})
    with pytest.raises(InputError, match=r"cover\.png is not text"):
        read(tmp_path)
    write(tmp_path, {"a.txt": "A novel."})
    assert read(tmp_path)[0] == ["A novel."]
    assert read([tmp_path / "README.md", tmp_path / "a.txt"])[0] == ["Read me.", "A novel."]
    write(tmp_path, {"b.py": "b = 1\n" * 99, "c.py": "c = 1", "d.py": "d = 1", "e.zip": b"PK\3\4"})
    texts, summary = read(tmp_path)
    assert (texts[:2], len(texts), "e.zip" in summary) == (["Read me.", "A novel."], 5, True)
    write(tmp_path, {"f.py": "f = 1", "log.txt": '{"a": 1}\n{"a": 2}\n'})
    assert read(tmp_path)[0][-1] == '{"a": 1}\n{"a": 2}\n'


def test_questions_do_not_hide_the_text_beside_them(tmp_path):
    write_csv(tmp_path / "faq.csv", PAIRS)
    write(tmp_path, {"README.md": "Read me."})
    assert len(corpus_of(tmp_path, validation_fraction=0, seq_len=256).sources["a"]) == len(PAIRS)
    write(tmp_path, {"novel.txt": "A novel. " * 999})
    with pytest.raises(InputError, match=r"examples \(faq.csv\) and plain text \(novel.txt\)"):
        corpus_of(tmp_path)


@pytest.mark.parametrize("added", ["later.txt", "tokens/later.txt"])
def test_tokens_do_not_hide_text_that_is_added_later(added, tmp_path):
    prepare([write_jsonl(tmp_path / "a.jsonl", TEXTS).parent], BYTES, tmp_path / "tokens")
    assert read(tmp_path)[0] == TEXTS
    with pytest.raises(InputError, match=r"both token files and other data.*later\.txt"):
        read(write(tmp_path, {added: "More."}))


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
@pytest.mark.parametrize("count", [1, 2])
def test_a_row_may_hold_a_list_of_objects(name, count, tmp_path):
    lists = {"examples": [{"input": "x", "output": "y"}]}
    write(tmp_path, {name: (json.dumps({"text": "hello", **lists}) + "\n") * count})
    assert read(tmp_path)[0] == ["hello"] * count
    write(tmp_path, {name: (json.dumps({"question": "Q", "answer": "A", **lists}) + "\n") * count})
    found = read_examples(SourceSpec(path=str(tmp_path), ignore=["examples"])).examples
    assert [example.messages for example in found] == [chat("Q", "A")] * count
    if name == "a.jsonl":
        assert len(read_table(tmp_path / name).columns) == 3


def test_the_summary_is_the_same_when_the_tokens_come_from_the_cache(tmp_path):
    write(tmp_path, {"a.jsonl": LINES, "b.txt": "Un café, s’il vous plaît.".encode("cp1252")})
    summary = read(write(tmp_path, {"c.png": PNG}))[1]
    tokens = sum(map(len, TEXTS)) + len("Un café, s’il vous plaît.".encode()) + 6
    assert summary.startswith(f"data.sources.a: 6 documents of {tokens} tokens from 2 files in")
    for words in ("c.png", "Not read: 'id'", "b.txt is not UTF-8, and is read as cp1252"):
        assert words in summary
    assert read(tmp_path)[1] == summary


def test_encoding_overrules_the_guess(tmp_path, cli):
    text = "Ţară şi ştiinţă"
    write(tmp_path, {"a.txt": text.encode("cp852")})
    assert read(tmp_path, encoding="cp852")[0] == [text]
    path = write_csv(tmp_path / "qa.csv", [(text, text)], encoding="cp852")
    assert text in cli("inspect", path, "--encoding", "cp852").out
    assert "no encoding 'zip'" in cli("inspect", path, "--encoding", "zip").err
    assert "Name its `encoding`" in cli("inspect", path, "--encoding", "utf-8").err


def test_what_stands_beside_a_list_of_rows_is_named(tmp_path):
    write(tmp_path, {"a.json": json.dumps({"title": "T", "data": [{"text": t} for t in TEXTS]})})
    texts, summary = read(tmp_path)
    assert texts == TEXTS
    assert "(beside the list of rows): 'title'." in summary


def test_scripts_that_outweigh_a_dataset_do_not_hide_its_splits(tmp_path):
    scripts = dict.fromkeys(("train.py", "test.py", "clean.py"), "import datasets\n" * 500)
    assert len(read(write(tmp_path, scripts))[0]) == 3
    write(tmp_path, {"data/train.jsonl": LINES, "data/test.jsonl": LINES})
    with pytest.raises(InputError, match=r"would train on \S*data/test\.jsonl\. "):
        read(tmp_path)


def test_a_file_beside_its_packed_copy_is_pointed_out(tmp_path, cli):
    (tmp_path / "a.jsonl").write_bytes(LINES)
    for name in ("a.jsonl.gz", "b.jsonl.gz"):
        (tmp_path / name).write_bytes(gzip.compress(LINES))
    assert "both are read: a.jsonl.gz." in cli("inspect", tmp_path).err
