"""matmul.cpp against PyTorch's product in double precision."""

from contextlib import contextmanager

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle.kernels.cpu.matmul import add_product, multiplies, own_matmul, unrounded_matmul

# Around the edges of a patch, a band, a layer and a block.
sizes = st.one_of(st.integers(0, 70), st.sampled_from([128, 191, 320, 321, 577, 641, 1100]))
layouts = st.sampled_from(["rows", "columns", "strided", "repeated"])
MARGIN = 3
FP32, BF16 = torch.float32, torch.bfloat16


@pytest.fixture(params=[FP32, BF16], ids=["fp32", "bf16"], scope="module")
def dtype(gcc, request):
    if not multiplies(request.param):
        pytest.skip("needs a processor that multiplies bf16")
    return request.param


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def amid_nans(size, layout="rows", dtype=FP32):
    """A random matrix within a larger one, so that a stray read or write shows."""
    *workers, rows, columns = size
    if layout == "columns":
        return amid_nans((*workers, columns, rows), dtype=dtype).mT
    if layout == "repeated":
        return amid_nans((*workers, 1, columns), dtype=dtype).expand(size)
    step = 2 if layout == "strided" else 1
    larger = (*workers, rows + 2 * MARGIN, columns * step + 2 * MARGIN)
    whole = torch.full(larger, torch.nan, dtype=dtype)
    return whole[..., MARGIN:-MARGIN, MARGIN:-MARGIN:step].normal_()


def assert_is_product(
    rows, depth, columns, left="rows", right="rows", adds=None, workers=(), types=(FP32,) * 3
):
    torch.manual_seed(rows + depth + columns)
    left = amid_nans((*workers, rows, depth), left, types[0])
    right = amid_nans((*workers, depth, columns), right, types[1])
    out = amid_nans((*workers, rows, columns), dtype=FP32 if adds == "itself" else types[2])
    addend = {None: None, "another": torch.randn(out.shape), "itself": out}[adds]
    exact = left.double() @ right.to(left.dtype).double() + (0 if addend is None else addend)
    own_matmul(left, right, addend, out)
    one_rounding = 2**-8 if out.dtype == BF16 else 0
    torch.testing.assert_close(out.double(), exact, atol=3e-4, rtol=one_rounding)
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
    in_fp32=st.tuples(st.booleans(), st.booleans()),
)
def test_any_sizes_and_layouts(dtype, count, in_fp32, **case):
    with threads(count):
        assert_is_product(**case, types=(dtype, *(FP32 if each else dtype for each in in_fp32)))


@pytest.mark.parametrize("instructions", ["x86-64", "haswell"])
def test_other_processors(build_for, instructions):
    build_for(instructions)
    assert_is_product(203, 341, 1101, "rows", "columns", "another")
    assert_is_product(203, 341, 1101, "columns", "rows", "itself")
    assert not multiplies(BF16)


@pytest.mark.parametrize("left", ["rows", "columns"])
def test_neither_threads_nor_other_rows_change_a_bit(dtype, left):
    left, right = amid_nans((400, 1500), left, dtype), torch.randn(1500, 700)
    with threads(1):
        alone = unrounded_matmul(left, right)
    for count in (2, 5, 16):
        with threads(count):
            assert unrounded_matmul(left, right).equal(alone)
    assert unrounded_matmul(left[101:108], right).equal(alone[101:108])


def test_a_nan_spoils_its_row_and_no_other(dtype):
    left = torch.ones(70, 400, dtype=dtype)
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
        (torch.zeros(2, 4), torch.ones(2, 3), torch.ones(3, 4).bfloat16()),
        (torch.zeros(2, 4).bfloat16(), torch.ones(2, 3).bfloat16(), torch.ones(3, 4)),
        (torch.zeros(2, 4), torch.ones(2, 3).half(), torch.ones(3, 4)),
    ],
)
def test_what_the_kernel_would_overrun_is_refused(total, left, right):
    with pytest.raises(ValueError, match="no product"):
        add_product(total, left, right)
