import json
import re
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.corpora import (
    BYTES,
    EOS,
    corpus_of,
    documents_of,
    ids_of,
    numbered,
    prepare,
    prose,
    text_of,
    write_jsonl,
)
from treadle.data.corpus import open_held_out, validation_rows
from treadle.data.tokens.megatron import write_index
from treadle.errors import InputError
from treadle.recipe.data import Data, SourceSpec


def line_numbers(source):
    return re.findall(r"Line\d+-\d{6}", text_of(source))


def test_each_document_trains_or_validates_and_no_copy_of_one_does_both(tmp_path):
    texts = numbered(500)
    a = write_jsonl(tmp_path / "a.jsonl", texts * 3)
    b = write_jsonl(tmp_path / "b.jsonl", texts[::2] + numbered(2000, "other"))
    corpus = corpus_of({"a": a, "b": b})
    held_out = {text for source in corpus.validation.values() for text in documents_of(source)}
    assert sorted(documents_of(corpus.sources["a"])) == sorted([*{*texts} - held_out] * 3)
    assert not held_out & {*documents_of(corpus.sources["b"])}
    assert len(documents_of(corpus.validation["a"])) == pytest.approx(25, abs=5)


def test_one_text_file_gives_passages_from_all_over_it(tmp_path):
    (tmp_path / "a.txt").write_text(prose(5000))
    corpus = corpus_of(tmp_path, validation_fraction=0.1, seq_len=4096)
    trained, held_out = line_numbers(corpus.sources["a"]), line_numbers(corpus.validation["a"])
    assert sorted(trained + held_out) == [f"Line0-{number:06}" for number in range(5000)]
    assert 480 < len(held_out) < 750
    assert held_out[0] < "Line0-002500" < held_out[-1]


def test_a_book_that_occurs_twice_in_one_file_is_held_out_in_both_places(tmp_path):
    (tmp_path / "a.txt").write_text(prose(3000) + prose(77, seed=1) + prose(3000))
    corpus = corpus_of(tmp_path, validation_fraction=0.1, seq_len=4096)
    held_out = set(line_numbers(corpus.validation["a"]))
    assert len(held_out) > 200
    assert not held_out & set(line_numbers(corpus.sources["a"]))


@pytest.mark.parametrize("copies", [1, 40])
def test_a_single_short_document_gives_its_tail(copies, tmp_path):
    text = " ".join(f"w{number}" for number in range(100))
    corpus = corpus_of(write_jsonl(tmp_path / "a.jsonl", [text] * copies))
    tail = text_of(corpus.validation["a"])
    assert 10 < len(tail) < 50
    assert text_of(corpus.sources["a"]) == (text + EOS).removesuffix(tail) * copies


def test_a_source_too_small_to_split_only_trains(tmp_path, capsys):
    corpus = corpus_of(write_jsonl(tmp_path / "a.jsonl", ["tiny"]))
    assert (corpus.validation, documents_of(corpus.sources["a"])) == ({}, ["tiny"])
    assert "too small" in capsys.readouterr().err


@pytest.mark.parametrize("role", ["validation", "test"])
@pytest.mark.parametrize("prepared", [False, True])
def test_held_out_files_inside_a_source_are_not_trained_on(role, prepared, tmp_path):
    held_out = numbered(30, "held")
    write_jsonl(tmp_path / "raw" / "train.jsonl", numbered(100) + held_out[:5])
    path = write_jsonl(tmp_path / "raw" / "val.jsonl", held_out)
    source = tmp_path / "raw" / "*.jsonl"
    if prepared:
        prepare([path.with_name("train.jsonl"), path], BYTES, source := tmp_path / "tokens")
    corpus = corpus_of(source, **{role: path})
    assert documents_of(getattr(corpus, role)[role]) == held_out
    assert "held" not in text_of(corpus.sources["a"])


def test_a_held_out_file_of_questions_inside_a_source_is_not_trained_on(tmp_path):
    for name in ("train", "val"):
        rows = (json.dumps({"question": f"{name} {n}?", "answer": "Yes."}) for n in range(9))
        (tmp_path / f"{name}.jsonl").write_text("\n".join(rows))
    corpus = corpus_of(tmp_path, validation=tmp_path / "val.jsonl", seq_len=128)
    assert (len(corpus.sources["a"]), len(corpus.validation["validation"])) == (9, 9)


def test_a_table_in_a_source_tree_does_not_make_it_a_file_of_questions(tmp_path):
    files = {"a.py": "import this", "b.csv": "x,y\n1,2", "c.md": "# Title"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert documents_of(corpus_of(tmp_path, validation_fraction=0).sources["a"]) == [
        *files.values()
    ]


def test_a_source_that_is_all_held_out_is_refused(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", numbered(10))
    with pytest.raises(InputError, match="holds only held-out text"):
        corpus_of(path, validation=path)


def test_foreign_token_files_give_their_last_documents(tmp_path):
    documents = np.arange(1000, 7000).reshape(3, 200, 10)
    documents[:, :, -1] = 256
    for number, ids in enumerate(documents):
        np.save(tmp_path / f"{number}.npy", ids)
    corpus = corpus_of(tmp_path, vocab_size=7000, validation_fraction=0.1025)
    assert ids_of(corpus.validation["a"]) == documents[:, 180:].ravel().tolist()
    assert ids_of(corpus.sources["a"]) == documents[:, :180].ravel().tolist()
    shutil.copy(tmp_path / "2.npy", tmp_path / "3.npy")
    named = corpus_of(tmp_path, vocab_size=7000, validation=tmp_path / "2.npy")
    assert ids_of(named.sources["a"]) == documents[:2].ravel().tolist()


@pytest.mark.parametrize("indexed", [False, True], ids=["npy", "megatron"])
def test_copies_of_held_out_documents_are_cut_from_foreign_token_files(indexed, tmp_path):
    texts = numbered(400)
    sources = {"raw": write_jsonl(tmp_path / "raw.jsonl", texts + numbered(400, "other"))}
    for name, its_texts in {"a": texts[-30:] + texts, "b": texts[::-1]}.items():
        documents = [[*text.encode(), 256] for text in its_texts]
        ids = np.concatenate(documents).astype("<u2")
        ids.tofile(path := tmp_path / f"{name}.{'bin' if indexed else 'npy'}")
        if indexed:
            write_index(path.with_suffix(".idx"), list(map(len, documents)), ids.dtype)
        sources[name] = path
    corpus = corpus_of(sources)
    held_out = {text for source in corpus.validation.values() for text in documents_of(source)}
    assert {texts[0], texts[-1]} <= held_out
    for name in sources:
        assert {*documents_of(corpus.sources[name])} - {*numbered(400, "other")} == {
            *texts
        } - held_out


def test_validation_does_not_depend_on_the_weights(tmp_path):
    a, b = (write_jsonl(tmp_path / f"{name}.jsonl", numbered(300, name)) for name in "ab")

    def fingerprints(weight):
        corpus = corpus_of({"a": {"path": a, "weight": 1}, "b": {"path": b, "weight": weight}})
        return [s.fingerprint for s in (*corpus.validation.values(), *corpus.sources.values())]

    assert fingerprints(0) == fingerprints(5)


@given(sizes=st.lists(st.integers(1, 300), min_size=1, max_size=6), cap=st.integers(1, 400))
def test_capped_validation_rows_are_distinct_and_from_every_source(sizes, cap):
    sources = {f"s{number}": range(size) for number, size in enumerate(sizes)}
    rows = validation_rows(sources, cap)
    assert len(set(rows)) == len(rows) == min(cap, sum(sizes))
    assert set(rows) <= set(validation_rows(sources, None))
    assert cap < len(sizes) or {name for name, _ in rows} == set(sources)


def test_held_out_text_is_scored_to_its_last_token(tmp_path):
    spec = SourceSpec(path=str(write_jsonl(tmp_path / "a.jsonl", ["x" * 40])))
    source = open_held_out(spec, Data(sources={"a": spec}, seq_len=32), BYTES)
    assert [len(source.row(index).targets) for index in range(len(source))] == [32, 8]


@pytest.mark.parametrize(
    ("options", "starts"), [({}, [4, 7]), ({"bos": True}, [5, 9]), ({"eos": False}, [3, 5])]
)
def test_masking_knows_where_documents_begin(options, starts, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["abc", "de", "fgh"])
    assert corpus_of(path, **options).sources["a"].row(0).starts is None
    masked = corpus_of(path, document_masking=True, **options)
    assert masked.sources["a"].row(0).starts.tolist() == starts


def test_weights_count_tokens_or_documents_or_follow_size(tmp_path):
    short = write_jsonl(tmp_path / "short.jsonl", [f"{n:09}" for n in range(960)])
    long = write_jsonl(tmp_path / "long.jsonl", [f"{n:039}" for n in range(80)])
    weighted = {"short": {"path": short, "weight": 2}, "long": {"path": long, "weight": 2}}
    assert corpus_of(weighted).weights == {"short": 0.5, "long": 0.5}
    assert corpus_of(weighted, weights_count="documents").weights["short"] == pytest.approx(0.2)
    by_size = corpus_of({"short": short, "long": long}, validation_fraction=0)
    assert by_size.weights == {"short": 0.75, "long": 0.25}


@pytest.mark.parametrize(
    ("name", "keys", "data", "message"),
    [
        ("a.jsonl", {"dtype": "uint16"}, {}, "`dtype` does not apply"),
        ("a.jsonl", {"loss_on": "all"}, {}, "`loss_on` does not apply"),
        ("a.jsonl", {"kind": "text", "answer": "a"}, {}, "`answer` does not apply"),
        ("a.txt", {"field": "body"}, {}, "plain text"),
        ("a.npy", {"field": "text"}, {}, "`field` does not apply"),
        ("a.npy", {"limit": 3}, {}, "no index"),
        ("a.npy", {"dtype": "uint16"}, {}, "says that it holds int64"),
        ("a.npy", {}, {"bos": True}, "data.bos applies to raw text"),
        ("a.npy", {}, {"eos": False}, "data.eos applies to raw text"),
        ("tokens", {}, {"bos": True}, "not prepared as data.bos"),
        ("tokens", {}, {"eos_id": 7}, "not prepared as data.eos_id"),
        ("missing", {}, {}, "data.sources.a: .* matches no file"),
    ],
)
def test_keys_are_refused_where_they_do_not_apply(name, keys, data, message, tmp_path):
    prepare([write_jsonl(tmp_path / "a.jsonl", numbered(5))], BYTES, tmp_path / "tokens")
    (tmp_path / "a.txt").write_text("Some text.")
    np.save(tmp_path / "a.npy", np.arange(100))
    with pytest.raises(InputError, match=message):
        corpus_of({"a": {"path": tmp_path / name, **keys}}, **data)


@pytest.fixture
def dataset(tmp_path):
    """A folder that is laid out as a hub dataset of two configurations."""
    card = "---\nconfigs:\n"
    for config in ("en", "fr"):
        card += f"- config_name: {config}\n  data_files:\n"
        for split in ("train", "test"):
            write_jsonl(tmp_path / "set" / f"{config}-{split}.jsonl", numbered(3, config + split))
            card += f"  - {{split: {split}, path: {config}-{split}.jsonl}}\n"
    (tmp_path / "set" / "README.md").write_text(f"{card}---\n")
    return str(tmp_path / "set")


def test_a_dataset_is_read_by_config_split_and_limit(dataset):
    def read(**keys):
        corpus = corpus_of({"a": {"hub": dataset, **keys}}, validation_fraction=0)
        return documents_of(corpus.sources["a"])

    assert read(config="fr", split="test", limit=2) == numbered(2, "frtest")
    assert read(config="all") == numbered(3, "entrain") + numbered(3, "frtrain")
    with pytest.raises(InputError, match="Cannot read the hub dataset"):
        read(config="de")
