import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.corpora import corpus_of, numbered, write_jsonl
from treadle.data.batches import lay_out
from treadle.data.order.mixing import cumulative_counts
from treadle.data.order.shuffle import Shuffle, permute
from treadle.data.order.stream import Stream
from treadle.data.rows import IGNORED, Row
from treadle.data.tokens.token_files import TokenFile
from treadle.errors import InputError
from treadle.files import json_sha256


class Rows:
    """A source of which only the order matters."""

    def __init__(self, count, extent_rows=1):
        self.count, self.extent_rows = count, extent_rows

    def __len__(self):
        return self.count


SOURCES = {"a": Rows(50), "b": Rows(100_003, 160), "c": Rows(150_000_000, 80)}


def located(stream, start, end):
    return [stream.locate(number) for number in range(start, end)]


def stored(stream):
    return json.loads(json.dumps(stream.state()))


def test_the_order_is_pinned():
    """Checkpoints rely on it. A new order needs a new ORDER_VERSION, beside this one."""
    stream = Stream(SOURCES, {"a": 1, "b": 2, "c": 3.5}, seed=42)
    assert located(stream, 0, 3) == [("c", 0, 85679), ("b", 0, 43358), ("b", 0, 61103)]
    changed = Stream(SOURCES, {"a": 1, "c": 1}, 42, stored(stream), at_row=1000)
    order = located(changed, 0, 2000) + located(changed, 10**10, 10**10 + 200)
    assert json_sha256(order)[:16] == "0685a5b61f8a45ee"


def test_the_eight_weights_of_a_real_job_are_delivered():
    weights = dict(zip("abcdefgh", [94.4, 55, 27, 10, 1, 0.7, 0.4, 0.3], strict=True))
    stream = Stream({name: Rows(10**6, 160) for name in weights}, weights, seed=777)
    counts = Counter(name for name, _, _ in located(stream, 0, 100_000))
    assert counts == stream.delivered(100_000)
    for name, weight in weights.items():
        assert counts[name] / 100_000 == pytest.approx(weight / 188.8, abs=0.0001)


def test_a_tiny_weight_is_not_rounded_away():
    stream = Stream(SOURCES, {"a": 0.0002, "b": 0.9998, "c": 0}, seed=0)
    assert stream.delivered(128_000) == {"a": 26, "b": 127_974, "c": 0}


@given(
    weights=st.lists(st.integers(1, 2**40), min_size=1, max_size=40), rows=st.integers(0, 10**12)
)
def test_cumulative_counts_never_fall_and_stay_near_their_share(weights, rows):
    now, then = cumulative_counts(weights, rows), cumulative_counts(weights, rows + 1)
    assert sum(now) == rows
    assert sorted(np.subtract(then, now)) == [0] * (len(weights) - 1) + [1]
    assert np.allclose(now, [rows * weight / sum(weights) for weight in weights], rtol=0, atol=3)


@given(rows=st.integers(1, 700), extent=st.integers(1, 20), window=st.integers(1, 64))
def test_each_epoch_is_a_permutation(rows, extent, window):
    shuffle = Shuffle(rows, extent, window, key=rows)
    draws = [shuffle.locate(draw) for draw in range(rows, 2 * rows)]
    assert sorted(draws) == [(1, row) for row in range(rows)]


def test_the_permutation_keeps_no_bit_of_its_input():
    positions = np.arange(20_000)
    moved = permute(positions, 20_000, key=5)
    for bit in range(12):
        assert np.mean((moved ^ positions) >> bit & 1) == pytest.approx(0.5, abs=0.02)
    assert abs(np.corrcoef(moved[:-1], moved[1:])[0, 1]) < 0.03


def test_orders_differ_by_seed_source_and_epoch():
    orders = set()
    for name, seed in (("a", 0), ("a", 1), ("b", 0)):
        indices = [row[2] for row in located(Stream({name: Rows(50)}, {name: 1}, seed), 0, 100)]
        orders |= {tuple(indices[:50]), tuple(indices[50:])}
    assert len(orders) == 6


def test_no_place_in_a_batch_belongs_to_one_source():
    names = [row[0] for row in located(Stream(SOURCES, {"a": 1, "b": 1}, 0), 0, 4000)]
    assert all(200 < names[place::8].count("a") < 300 for place in range(8))


def test_resuming_in_the_third_epoch_gives_the_same_rows():
    """Seen in other trainers: after a restart, a later epoch is shuffled in another way."""
    whole = Stream(SOURCES, {"a": 1, "b": 1}, seed=3)
    resumed = Stream(dict(reversed(SOURCES.items())), {"b": 2, "a": 2}, 3, stored(whole), 250)
    assert 100 < whole.delivered(250)["a"] < 150
    assert located(resumed, 250, 600) == located(whole, 250, 600)


@given(first=st.integers(1, 300), second=st.integers(1, 300))
def test_each_source_goes_on_from_its_own_count_when_weights_change(first, second):
    """Seen in other trainers: new source weights make a run skip or repeat rows."""
    before = Stream({name: SOURCES[name] for name in "ab"}, {"a": 1, "b": 1}, seed=1)
    paused = Stream(
        {name: SOURCES[name] for name in "ac"}, {"a": 1, "c": 1}, 1, stored(before), first
    )
    change = first + second
    stream = Stream(SOURCES, {"a": 2, "b": 1, "c": 0}, 1, stored(paused), change)
    assert located(stream, 0, first) == located(before, 0, first)
    assert located(stream, first, change) == located(paused, first, change)
    rows = located(stream, 0, change + 384)
    assert Counter(row[0] for row in rows[change:]) == {"a": 256, "b": 128}
    for name in "ab":
        own = [row for row in rows if row[0] == name]
        assert own == located(Stream(SOURCES, {name: 1}, seed=1), 0, len(own))


def test_a_newer_order_is_refused():
    with pytest.raises(InputError, match="order version 2"):
        Stream(SOURCES, {"a": 1}, 0, {"order_version": 2}, 10)


def test_two_ranks_see_every_token_of_seven_files_once_per_epoch(tmp_path):
    """Seen in other trainers: with more files than ranks, some are never read."""
    for number, ids in enumerate(np.array_split(np.arange(1000), 7)):
        np.save(tmp_path / f"{number}.npy", ids)
    corpus = corpus_of(tmp_path, vocab_size=1000, validation_fraction=0)
    epoch = len(corpus.sources["a"])
    ranks = [Stream(corpus.sources, corpus.weights, 0).rows(range(r, epoch, 2)) for r in (0, 1)]
    targets = np.concatenate([row.targets for rows in ranks for row in rows])
    assert len(targets) == epoch * 32
    assert sorted(targets[targets != IGNORED]) == list(range(1, 1000))


def test_an_epoch_is_served_by_large_reads_of_each_token_once(tmp_path, monkeypatch):
    with (tmp_path / "a.npy").open("wb") as file:
        file.truncate(2 * 30_000_000)
    corpus = corpus_of(tmp_path, seq_len=8192)
    reads, read = [], TokenFile.read
    monkeypatch.setattr(TokenFile, "read", lambda f, a, b: reads.append(b - a) or read(f, a, b))
    stream = Stream(corpus.sources, corpus.weights, 0)
    for number in range(len(corpus.sources["a"])):
        stream.rows([number])
    assert sum(reads) == pytest.approx(30_000_000, rel=0.01)  # The held-out tokens too.
    assert 2 * np.mean(reads) > 256 * 1024


def test_masked_rows_number_their_documents(tmp_path):
    corpus = corpus_of(
        write_jsonl(tmp_path / "a.jsonl", numbered(99)), document_masking=True, seq_len=64
    )
    source = corpus.sources["a"]
    [batch] = lay_out([source.row(index) for index in range(20)], 64, 20)
    assert (np.diff(batch.documents) == (batch.tokens[:, :-1] == 256)).all()


@given(lengths=st.lists(st.integers(1, 40), min_size=1, max_size=30), size=st.integers(1, 5))
def test_laying_out_keeps_every_row_whole_and_apart(lengths, size):
    rows = [Row(np.full(length, n), np.full(length, n)) for n, length in enumerate(lengths)]
    found = []
    for batch in lay_out(rows, 40, size):
        assert len(batch.tokens) <= size
        assert batch.tokens.shape[1] in (16, 32, 40)
        documents = np.zeros_like(batch.tokens) if batch.documents is None else batch.documents
        for tokens, targets, numbers in zip(batch.tokens, batch.targets, documents, strict=True):
            real = targets != IGNORED
            assert (tokens[real] == targets[real]).all()
            found += [tokens[real & (numbers == n)].tolist() for n in np.unique(numbers[real])]
    assert sorted(found) == [row.tokens.tolist() for row in rows]


def test_short_rows_are_spread_evenly_over_their_sequences():
    [batch] = lay_out([Row(np.ones(16, int), np.ones(16, int))] * 6, 80, 8)
    assert batch.tokens.shape == (2, 48)


@given(count=st.integers(1, 9), size=st.integers(1, 5))
def test_full_rows_are_laid_out_alike_with_and_without_a_mask(count, size):
    ids = np.arange(count * 41).reshape(count, 41)
    plain, masked = (
        lay_out([Row(row[:-1], row[1:], starts) for row in ids], 40, size)
        for starts in (None, np.array([], int))
    )
    for batch, expected in zip(plain, masked, strict=True):
        assert np.array_equal([batch.tokens, batch.targets], [expected.tokens, expected.targets])
        assert batch.documents is None
