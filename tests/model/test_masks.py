"""Masks against their definition, pair by pair."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils._python_dispatch import TorchDispatchMode

from treadle.model.attention import attend, attend_without_math_kernel
from treadle.model.masks import LongMask, block_mask, dense_mask

lengths_of_documents = st.lists(st.integers(1, 400), min_size=1, max_size=5)


def numbered(lengths):
    documents = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    return torch.stack([documents, documents[-1] - documents.flip(0)])


def by_definition(queries, keys, values, documents, shared=None):
    keys, values = (x.repeat_interleave(queries.shape[1] // x.shape[1], 1) for x in (keys, values))
    of_keys = documents[:, None, None, :]
    sees = ((documents[:, None, :, None] == of_keys) | (of_keys == shared)).tril()
    scores = queries @ keys.mT / queries.shape[-1] ** 0.5
    return scores.where(sees[:, :, -queries.shape[2] :], -torch.inf).softmax(-1) @ values


def operands(queries, keys, sequences=2):
    torch.manual_seed(keys)
    sizes = [(4, queries), (2, keys), (2, keys)]
    return [torch.randn(sequences, *size, 8, requires_grad=True) for size in sizes]


def with_gradients(output, inputs):
    return output, *torch.autograd.grad(output.square().sum(), inputs)


@settings(max_examples=10)
@given(lengths_of_documents, st.sampled_from([None, 0]), st.integers(0, 40))
def test_a_mask_made_in_chunks_gives_the_same_attention(lengths, shared, cached):
    documents = numbered([*lengths, 500])
    inputs = operands(documents.shape[1] - cached, documents.shape[1])
    found = with_gradients(attend(*inputs, LongMask(documents, shared)), inputs)
    expected = with_gradients(by_definition(*inputs, documents, shared), inputs)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("queries", [1, 7, 30])
@pytest.mark.parametrize("lengths", [[30], [4, 20, 6]])
def test_shared_key_heads_are_spread_as_cuda_needs_them(queries, lengths):
    documents, inputs = numbered(lengths), operands(queries, 30)
    is_plain = len(lengths) == 1 and queries == 30
    mask = None if is_plain else dense_mask(documents, torch.float32, queries)
    found = attend_without_math_kernel(*inputs, mask)
    torch.testing.assert_close(found, by_definition(*inputs, documents))


@settings(max_examples=15)
@given(lengths_of_documents | st.lists(st.sampled_from([128, 256, 384]), min_size=1, max_size=3))
def test_the_block_mask_is_the_one_that_pytorch_finds_pair_by_pair(lengths):
    documents, length = numbered(lengths), sum(lengths)

    def sees(sequence, _head, query, key):
        return (key <= query) & (documents[sequence, query] == documents[sequence, key])

    found = block_mask(documents, torch.float32)
    expected = create_block_mask(sees, 2, None, length, length, device="cpu")
    for side in ("kv", "full_kv", "q", "full_q"):
        for name in (f"{side}_num_blocks", f"{side}_indices"):
            assert torch.equal(getattr(found, name), getattr(expected, name)), name
    index = torch.arange(length)
    pairs = (torch.arange(2)[:, None, None], None, index[:, None], index)
    assert torch.equal(found.mask_mod(*pairs), sees(*pairs))


class Largest(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        if isinstance(result, torch.Tensor):
            self.values = max(self.values, result.numel())
        return result


def test_no_tensor_of_a_long_masked_pass_is_quadratic():
    length, kept = 4096, []
    documents, inputs = (torch.arange(length) // 700)[None], operands(length, length, 1)
    keeping = torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x)
    with Largest() as largest, keeping:
        attend(*inputs, dense_mask(documents, torch.float32))
    assert largest.values <= 512 * length
    assert sum(x.numel() for x in kept) <= 512 * length
