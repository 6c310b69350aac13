"""Few-bit and sparse messages."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from treadle.parallel.messages import decode, encode
from treadle.parallel.traffic import kept_values, row_fields
from treadle.recipe.workers import Compression


@given(
    bits=st.sampled_from([2, 4, 8, 32]),
    density=st.sampled_from([1, 0.999, 0.3, 0.01]),
    width=st.integers(1, 300) | st.sampled_from([1 << 15, (1 << 15) + 1]),
    tails=st.sampled_from([1, 7]),
    seed=st.integers(0, 99),
)
def test_a_row_has_its_stated_bytes_and_loses_less_than_itself(bits, density, width, tails, seed):
    compression = Compression(bits, density)
    values = torch.randn(2, 3, width, generator=torch.Generator().manual_seed(seed)) ** tails
    values[0, 1] = 0
    message = encode(values, compression)
    assert (message.dtype, message.shape[-1]) == (torch.uint8, sum(row_fields(width, compression)))
    received = decode(message, width, compression)
    assert (received.count_nonzero(dim=-1) <= kept_values(width, compression)).all()
    assert ((values - received).norm(dim=-1) <= 0.9999 * values.norm(dim=-1)).all()
    # A shard's rows are coded as the whole tensor's are.
    assert torch.equal(
        decode(encode(values[:, 2:], compression), width, compression), received[:, 2:]
    )
    if bits == 32:
        assert torch.equal(received[received != 0], values[received != 0])
