import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from treadle.data.rows import Row
from treadle.mixture import overlap
from treadle.mixture.overlap import measure_overlap


class Rows:
    def __init__(self, ids, length):
        self.rows = np.array(ids, dtype=np.int64).reshape(-1, length)

    def __len__(self):
        return len(self.rows)

    def row(self, index):
        return Row(self.rows[index], self.rows[index])


def passages(ids):
    return {tuple(ids[at : at + 4]) for at in range(len(ids) - 3)}


@given(
    st.lists(st.integers(0, 2), max_size=40), st.lists(st.integers(0, 2), min_size=30, max_size=30)
)
def test_it_agrees_with_sets_of_tuples(target, pool):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(overlap, "_BLOCK_TOKENS", 6)
        patch.setattr(overlap, "_FILTER_BITS", 8)
        found = measure_overlap({"t": [np.array(target, np.int64)]}, {"s": Rows(pool, 3)}, 4)
    expected = len(passages(target) & passages(pool)) / max(1, len(passages(target)))
    assert found.found == {"t": {"s": expected}}
    assert found.scanned == {"s": 1.0}


def test_a_large_source_is_sampled_and_says_so(monkeypatch):
    monkeypatch.setattr(overlap, "_BLOCK_TOKENS", 100)
    ids = np.arange(10_000)
    found = measure_overlap({"t": [ids]}, {"s": Rows(ids, 10)}, 4, max_tokens=2500)
    assert found.scanned["s"] == 0.25
    assert found.found_anywhere["t"] == pytest.approx(0.25, abs=0.03)
