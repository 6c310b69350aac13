"""Held-out text stays out of training, in token files of any size and number."""

import sys

import numpy as np
import pytest

from support.corpora import BYTES, corpus_of, ids_of, numbered, write_jsonl
from treadle.data.corpus import open_corpus
from treadle.data.rows import IGNORED
from treadle.data.tokens import held_out
from treadle.recipe.schema import Recipe

EOS = 256


def targets_of(source):
    rows = np.concatenate([source.row(index).targets for index in range(len(source))])
    return rows[: source.token_count - 1]


def test_copies_in_a_file_too_large_to_scan_get_no_loss(tmp_path):
    rng = np.random.default_rng(0)
    lengths = rng.choice([3, 40, 511, 512, 513, 3000], 1500)
    book = np.concatenate([[*rng.integers(300, 60_000, n - 1), EOS] for n in lengths]).astype("<u2")
    np.tile(book, 2**25 // len(book) + 2).tofile(tmp_path / "a.npy")
    corpus = corpus_of(tmp_path, vocab_size=60_000, seq_len=8192)
    tail = corpus.validation["a"].token_count
    assert 300_000 < tail < len(book)
    source = corpus.sources["a"]
    expected = np.resize(np.append(book[:-tail], [IGNORED] * tail), source.token_count)
    assert np.array_equal(targets_of(source), expected[1:])


@pytest.mark.parametrize("ends", [[], [EOS]], ids=["no documents", "long documents"])
def test_the_held_out_end_of_a_long_text_gets_no_loss_in_its_copy(ends, tmp_path):
    book = np.append(np.arange(300, 30_300), ends).astype("<u2")
    np.tile(book, 2).tofile(tmp_path / "a.npy")
    corpus = corpus_of(tmp_path, vocab_size=40_000, seq_len=512)
    held = ids_of(corpus.validation["a"])
    assert len(held) == 3000
    assert targets_of(corpus.sources["a"]).tolist().count(IGNORED) == 3000
    assert not {*held} & {*ids_of(corpus.sources["a"])}


def test_large_raw_text_gets_no_loss_on_what_a_token_file_holds_out(tmp_path, monkeypatch):
    monkeypatch.setattr(held_out, "LARGEST_COMPARED_TOKENS", 0)
    texts = numbered(50)
    np.save(tmp_path / "held.npy", [id_ for text in texts[::2] for id_ in (*text.encode(), EOS)])
    corpus = corpus_of(write_jsonl(tmp_path / "a.jsonl", texts), validation=tmp_path / "held.npy")
    trained = [id_ for text in texts[1::2] for id_ in (*text.encode(), EOS)]
    assert ids_of(corpus.sources["a"])[1:] == trained


@pytest.mark.parametrize("kind", ["jsonl", "npy"])
def test_the_work_of_cutting_grows_in_step_with_the_sources(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("treadle.files.sync", lambda path: None)  # Only for speed.
    cut_from, lines = held_out.Withheld.cut_from, []

    def count(frame, event, _):
        lines[-1] += 1
        return count if frame.f_code.co_filename == held_out.__file__ else None

    def counted(*arguments):
        sys.settrace(count)
        try:
            return cut_from(*arguments)
        finally:
            sys.settrace(None)

    monkeypatch.setattr(held_out.Withheld, "cut_from", counted)
    for number in range(40):
        texts = numbered(10, f"source {number}")
        write_jsonl(tmp_path / f"{number}.jsonl", texts)
        np.save(tmp_path / f"{number}.npy", [*"".join(texts).encode()])
    for sources in (10, 40):
        lines.append(0)
        corpus_of({f"s{number}": tmp_path / f"{number}.{kind}" for number in range(sources)})
    assert lines[1] < 4.2 * lines[0]


def test_a_run_of_the_first_edition_keeps_its_targets(tmp_path):
    np.tile(np.arange(300, 30_300), 2).astype("<u2").tofile(tmp_path / "a.npy")
    model = {"width": 32, "layers": 1, "heads": 2, "vocab_size": 40_000}
    values = {"defaults": 1, "model": model, "data": {"sources": {"a": tmp_path}}}
    assert IGNORED not in targets_of(open_corpus(Recipe.from_dict(values), BYTES).sources["a"])
