"""Rows whose length changes along the stream. Each token's id here is its place in its source."""

import json
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.corpora import corpus_of, counting, numbered, write_jsonl
from treadle.data.order.stream import Stream
from treadle.data.rows import IGNORED
from treadle.data.tokens import token_source
from treadle.data.tokens.token_files import TokenFile

LENGTHS = st.sampled_from([2, 3, 4, 7, 8, 16, 50])
CHANGES = st.tuples(st.integers(1, 40), LENGTHS, st.sampled_from([(1, 1), (1, 0), (0, 1), (5, 1)]))


@settings(max_examples=60, deadline=None)
@given(
    sizes=st.tuples(st.integers(2, 60), st.integers(60, 600)),
    seq_len=LENGTHS,
    changes=st.lists(CHANGES, min_size=1, max_size=5),
    window=st.integers(1, 4),
    seed=st.integers(0, 99),
)
def test_every_token_is_read_once_before_any_is_read_again(sizes, seq_len, changes, window, seed):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(token_source, "EXTENT_TOKENS", 16)
        sources = {"a": counting(sizes[0], seq_len), "b": counting(sizes[1], seq_len, 1000)}
        stream, lengths = Stream(sources, {"a": 1, "b": 1}, seed, window=window), []
        length = seq_len
        for rows, new_length, (a, b) in changes:
            lengths += [length] * rows
            length = new_length
            stream.change(len(lengths), {"a": a, "b": b}, length)
        last_change = len(lengths)
        lengths += [length] * (900 // length)
        rows = stream.rows(range(len(lengths)))
        assert [len(row.tokens) for row in rows] == lengths

        read = defaultdict(list)
        for number, row in enumerate(rows):
            trained = row.targets != IGNORED
            assert (row.targets[trained] == row.tokens[trained] + 1).all()
            read[stream.locate(number)[:2]] += (row.targets[trained] % 1000).tolist()
        for (name, epoch), targets in read.items():
            assert len(set(targets)) == len(targets)
            if (name, epoch + 1) in read:
                assert sorted(targets) == list(range(1, sources[name].token_count))
        for name, epochs in stream.epochs(len(rows)).items():
            targets = sum(len(own) for (source, _), own in read.items() if source == name)
            positions, padding = sources[name].token_count - 1, max(lengths) * 2
            assert epochs == pytest.approx(targets / positions, abs=padding / positions)

        state, at = json.loads(json.dumps(stream.state())), last_change + 3
        resumed = Stream(sources, {"a": a, "b": b}, 0, state, at, seq_len=length, window=window)
        again = resumed.rows(range(len(rows)))
        assert [row.tokens.tolist() for row in again] == [row.tokens.tolist() for row in rows]


def test_long_rows_of_a_large_source_are_unbroken_text():
    stream = Stream({"a": counting(15 * 10**12, 4096)}, {"a": 1}, 0)
    stream.change(10**9 + 77, {"a": 1}, 32_768)
    for row in stream.rows([10**9 + 77, 10**9 + 500, 12 * 10**8]):
        assert (np.diff(row.tokens) == 1).all()
    assert stream.patched_rows(12 * 10**8) == {"a": 0}


def test_a_source_that_waited_for_the_long_rows_is_cut_whole():
    stream = Stream({"a": counting(999, 4), "b": counting(641, 4, 1000)}, {"a": 1, "b": 0}, 0)
    stream.change(100, {"a": 1, "b": 1}, 64)
    whole = [row for row in stream.rows(range(100, 116)) if row.tokens[0] >= 1000]
    assert whole
    assert all((np.diff(row.tokens) == 1).all() for row in whole)
    assert stream.patched_rows(116) == {"a": 16 - len(whole), "b": 0}


def test_a_mask_ends_at_each_document_and_each_gap(tmp_path, monkeypatch):
    monkeypatch.setattr(token_source, "EXTENT_TOKENS", 64)
    path = write_jsonl(tmp_path / "a.jsonl", numbered(60))
    source = corpus_of(path, document_masking=True, validation_fraction=0).sources["a"]
    ids, openings = source.text.read(0, source.token_count, with_documents=True)
    for spans in ([(0, 700)], [(5, 64), (64, 90), (301, 520), (17, 18)]):
        row, places = source.joined(spans, 700), np.concatenate([np.arange(*s) for s in spans])
        assert (row.tokens[: len(places)] == ids[places]).all()
        begins = np.isin(places[1:], openings) | (np.diff(places) != 1)
        assert row.starts.tolist() == (np.flatnonzero(begins) + 1).tolist()


def test_the_rest_of_an_epoch_is_served_by_large_reads(tmp_path, monkeypatch):
    with (tmp_path / "a.npy").open("wb") as file:
        file.truncate(2 * 30_000_000)
    corpus = corpus_of(tmp_path, seq_len=2048, validation_fraction=0, mask_held_out=False)
    reads, read = [], TokenFile.read
    monkeypatch.setattr(TokenFile, "read", lambda f, a, b: reads.append(b - a) or read(f, a, b))
    stream = Stream(corpus.sources, corpus.weights, 0)
    stream.change(10, corpus.weights, 8192)
    for number in range(10, 3600):
        stream.rows([number])
    assert sum(reads) < 1.05 * 30_000_000
