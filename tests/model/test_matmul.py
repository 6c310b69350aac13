"""matmul.cpp against PyTorch's product in double precision."""

from contextlib import contextmanager

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle.model.cpu.matmul import add_product, own_matmul

# Around the edges of a patch, a band, a layer and a block.
sizes = st.one_of(st.integers(0, 70), st.sampled_from([128, 191, 320, 321, 577, 1100]))
layouts = st.sampled_from(["rows", "columns", "strided", "repeated"])
MARGIN = 3


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def amid_nans(size, layout="rows"):
    """A random matrix within a larger one, so that a stray read or write shows."""
    *workers, rows, columns = size
    if layout == "columns":
        return amid_nans((*workers, columns, rows)).mT
    if layout == "repeated":
        return amid_nans((*workers, 1, columns)).expand(size)
    step = 2 if layout == "strided" else 1
    whole = torch.full((*workers, rows + 2 * MARGIN, columns * step + 2 * MARGIN), torch.nan)
    return whole[..., MARGIN:-MARGIN, MARGIN:-MARGIN:step].normal_()


def assert_is_product(rows, depth, columns, left="rows", right="rows", adds=None, workers=()):
    torch.manual_seed(rows + depth + columns)
    left = amid_nans((*workers, rows, depth), left)
    right = amid_nans((*workers, depth, columns), right)
    out = amid_nans((*workers, rows, columns))
    addend = {None: None, "another": torch.randn(out.shape), "itself": out}[adds]
    exact = left.double() @ right.double() + (0 if addend is None else addend)
    own_matmul(left, right, addend, out)
    torch.testing.assert_close(out.double(), exact, atol=3e-4, rtol=0)
    assert out._base.isfinite().sum() == out.numel()


@settings(max_examples=300)
@given(
    count=st.sampled_from([1, 2, 3, 6]),
    rows=sizes,
    depth=sizes,
    columns=sizes,
    left=layouts,
    right=layouts,
    adds=st.sampled_from([None, "another", "itself"]),
    workers=st.sampled_from([(), (2,)]),
)
def test_any_sizes_and_layouts(gcc, count, **case):
    with threads(count):
        assert_is_product(**case)


@pytest.mark.parametrize("instructions", ["x86-64", "haswell"])
def test_other_processors(build_for, instructions):
    build_for(instructions)
    assert_is_product(203, 341, 1101, "rows", "columns", "another")
    assert_is_product(203, 341, 1101, "columns", "rows", "itself")


@pytest.mark.parametrize("left", ["rows", "columns"])
def test_neither_threads_nor_other_rows_change_a_bit(gcc, left):
    left, right = amid_nans((400, 1500), left), torch.randn(1500, 700)
    with threads(1):
        alone = own_matmul(left, right)
    for count in (2, 5, 16):
        with threads(count):
            assert own_matmul(left, right).equal(alone)
    assert own_matmul(left[101:108], right).equal(alone[101:108])


def test_a_nan_spoils_its_row_and_no_other(gcc):
    left = torch.ones(70, 400)
    left[65, 399] = torch.nan
    spoiled = own_matmul(left, torch.zeros(400, 30)).isnan()
    assert spoiled[65].all()
    assert spoiled.sum() == 30


@pytest.mark.parametrize(
    ("total", "left", "right"),
    [
        (torch.zeros(2, 4), torch.ones(2, 3), torch.ones(5, 4)),
        (torch.zeros(2, 3), torch.ones(2, 3), torch.ones(3, 4)),
        (torch.zeros(4, 2).T, torch.ones(2, 3), torch.ones(3, 4)),
        (torch.zeros(2, 4), torch.ones(2, 3).bfloat16(), torch.ones(3, 4)),
    ],
)
def test_what_the_kernel_would_overrun_is_refused(total, left, right):
    with pytest.raises(ValueError, match="no fp32 product"):
        add_product(total, left, right)
